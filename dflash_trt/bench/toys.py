"""Tiny checkpoints with random weights, with which a backend can be checked on a machine that has no network."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from dflash_trt.base.files import write_json
from dflash_trt.bench.sizes import QWEN_35B, Configs, manifest_of, qwen3, with_drafter
from dflash_trt.checkpoints.weights import EMBEDDING, HEAD
from dflash_trt.models.layers.weighted import sources

_SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 1024}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}  # so no rounding changes a choice

DENSE = qwen3("4B", **_SMALL, num_hidden_layers=2, target_layer_ids=[0, 1])
HYBRID = with_drafter(QWEN_35B[0] | _SMALL | _RECURRENT | _EXPERTS, **_SMALL, num_hidden_layers=1)


def write_pair(configs: Configs, folder: Path) -> tuple[Path, Path]:
    """Write checkpoints of a target and its drafter, and give their folders."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    manifest, rng = manifest_of(configs), torch.Generator().manual_seed(0)
    for graph, config in zip(("target", "drafter"), configs, strict=True):
        origins = sources(manifest.module(graph)).values()
        shapes = {name: shape for origin in origins for name, shape in origin.parts.items()}
        if graph == "target":
            shapes |= dict.fromkeys((EMBEDDING, HEAD), (config["vocab_size"], config["hidden_size"]))
            shapes = {manifest.target.stored_name(name): shape for name, shape in shapes.items()}
        tensors = {name: torch.randn(shape, generator=rng) * shape[-1] ** -0.5 for name, shape in shapes.items()}
        write_json(folder / graph / "config.json", config)
        save_file({name: x + (x.dim() == 1) for name, x in tensors.items()}, folder / graph / "model.safetensors")

    vocabulary = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer: Any = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "target" / "tokenizer.json"))
    write_json(folder / "target" / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    return folder / "target", folder / "drafter"
