"""Timing models with random weights: a step's cost depends on shapes, not on what was learnt."""

from typing import Any

import torch
from torch import Tensor

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.device import wall_seconds
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.weighted import sources
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.ops.gemm.operation import random_matrix
from dflash_trt.ops.operation import Random
from dflash_trt.quant.packed import Packed

CONTEXT = 512


class RandomWeights:
    """A reader of random weights, which stands in for that of a bundle's graph."""

    def __init__(self, manifest: Manifest, graph: str, device: torch.device) -> None:
        self._manifest, self._module, self._device = manifest, manifest.module(graph), device
        self._origins, self._random = sources(self._module), Random(device)

    def __call__(self, name: str) -> Tensor:
        if not self._origins[name].parts:  # it follows from the config
            return self._origins[name].combine()
        weight = torch.empty_like(self._module.get_parameter(name), device=self._device)
        return weight.fill_(1) if weight.dim() == 1 else weight.normal_(0, 0.5 * weight.shape[-1] ** -0.5)

    def packed(self, name: str) -> Packed | None:
        matrix: Any = self._module.get_submodule(name.removesuffix(".weight"))
        format = matrix.format(self._manifest.quantization)
        outputs, inputs = matrix.weight.shape
        return format and random_matrix(self._random, format, outputs, inputs, self._manifest.torch_dtype)


def random_tables(manifest: Manifest) -> dict[str, Tensor]:
    """Make the embedding and the drafter's tables with random values, on the host."""
    shapes = manifest.drafter.candidate_head().table_shapes() if manifest.drafter else {}
    shapes["embedding"] = (manifest.target.vocab_size, manifest.target.hidden_size)
    tables = {
        name: torch.empty(shape, dtype=manifest.torch_dtype).uniform_(-0.1, 0.1) for name, shape in shapes.items()
    }
    return tables | (random_hashes(ngrams) if (ngrams := manifest.target.ngrams) else {})


def random_hashes(ngrams: NgramSettings) -> dict[str, Tensor]:
    sizes, multipliers = torch.full((ngrams.heads,), ngrams.fewest_rows), torch.randint(1 << 40, (ngrams.longest,))
    return {"ngram_multipliers": multipliers, "ngram_sizes": sizes, "ngram_offsets": sizes.cumsum(0) - sizes}


def draft_costs(manifest: Manifest, device: torch.device) -> list[dict[str, Any]]:
    """Time one drafter pass on the torch backend, for this drafter's widths at other depths and block sizes."""
    shapes = [(layers, block_size) for layers in (1, 3, 5) for block_size in (4, 8, 16)]
    return [{"layers": n, "block_size": k, "draft_s": _draft_seconds(manifest, n, k, device)} for n, k in shapes]


def _draft_seconds(manifest: Manifest, layers: int, block_size: int, device: torch.device) -> float:
    assert manifest.drafter is not None
    masks = manifest.drafter.masks[:1] * layers
    settings = manifest.drafter.model_copy(update={"layers": layers, "block_size": block_size, "masks": masks})
    manifest, limits = manifest.model_copy(update={"drafter": settings}).with_declared_state(), Limits(CONTEXT, 1)
    backend = TorchBackend(manifest, {"drafter": RandomWeights(manifest, "drafter", device)}, limits, device)
    with backend.active():
        taps = torch.randn(1, block_size, settings.tap_width, device=device).to(backend.dtype)
        block = torch.randn(1, block_size, settings.input_size, device=device).to(backend.dtype)
        position, count = torch.tensor([[CONTEXT - 2 * block_size], [block_size]], device=device)
        inputs = (taps, position, count, block, torch.arange(CONTEXT, device=device))
        state = backend.new_state("drafter", 1).tensors(slice(1))
        return wall_seconds(
            lambda: backend.runner.run(backend, "drafter", None, lambda: backend.run("drafter", inputs, state)), device
        )
