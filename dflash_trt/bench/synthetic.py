"""Timing models with random weights: a step's cost depends on shapes, not on what was learnt."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.weighted import sources
from dflash_trt.ops.operation import Random
from dflash_trt.ops.product.operation import random_matrix
from dflash_trt.quant.packed import Packed

CONTEXT = 512


class RandomWeights:
    """Reads as a bundle's graph would."""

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
    """On the host."""
    stored = manifest.drafter.candidate_head().stored_tables() if manifest.drafter else {}
    shapes = {name: shape for name, (_, shape) in stored.items()}
    shapes["embedding"] = (manifest.target.vocab_size, manifest.target.hidden_size)
    return {name: torch.empty(shape, dtype=manifest.torch_dtype).uniform_(-0.1, 0.1) for name, shape in shapes.items()}


def fastest(run: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """Seconds for one call, after two to warm up."""
    times = []
    for _ in range(2 + repeats):
        started = time.perf_counter()
        run()
        if device.type != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[2:])


def draft_costs(manifest: Manifest, device: torch.device) -> list[dict[str, Any]]:
    """One drafter pass on the torch backend, for this drafter's widths at other depths and block sizes."""
    shapes = [(layers, block_size) for layers in (1, 3, 5) for block_size in (4, 8, 16)]
    return [{"layers": n, "block_size": k, "draft_s": _draft_seconds(manifest, n, k, device)} for n, k in shapes]


def _draft_seconds(manifest: Manifest, layers: int, block_size: int, device: torch.device) -> float:
    assert manifest.drafter is not None
    masks = manifest.drafter.masks[:1] * layers
    settings = manifest.drafter.model_copy(update={"layers": layers, "block_size": block_size, "masks": masks})
    manifest, limits = manifest.model_copy(update={"drafter": settings}).with_declared_state(), Limits(CONTEXT, 1)
    backend = TorchBackend(manifest, {"drafter": RandomWeights(manifest, "drafter", device)}, limits, device)
    with backend.active():
        taps, block = (
            torch.randn(1, block_size, size, device=device).to(backend.dtype)
            for size in (settings.tap_width, settings.hidden_size)
        )
        position, count = torch.tensor([[CONTEXT - 2 * block_size], [block_size]], device=device)
        inputs = (taps, position, count, block, torch.arange(CONTEXT, device=device))
        state = backend.new_state("drafter", 1).tensors(slice(1))
        return fastest(
            lambda: backend.runner.run(backend, "drafter", None, lambda: backend.run("drafter", inputs, state)), device
        )
