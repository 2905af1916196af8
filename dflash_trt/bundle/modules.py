"""The torch module behind each of a bundle's graphs."""

import torch
from torch import nn

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.drafter import Drafter
from dflash_trt.models.layers import Head
from dflash_trt.models.target import Target


def graph_module(manifest: Manifest, graph: str, dtype: torch.dtype) -> nn.Module:
    """Without weights: its parameters are on the meta device."""
    with torch.device("meta"):
        if graph == "target":
            return Target(manifest.target, manifest.drafter.taps, dtype)
        if graph == "drafter":
            return Drafter(manifest.drafter, dtype)
        vocab_size = manifest.draft_vocab_size if graph == "draft_head" else None
        return Head(manifest.target.hidden_size, vocab_size or manifest.target.vocab_size)


def weight_counts(manifest: Manifest) -> dict[str, int]:
    modules = {graph: graph_module(manifest, graph, torch.float32) for graph in manifest.graphs}
    return {graph: sum(weight.numel() for weight in module.parameters()) for graph, module in modules.items()}
