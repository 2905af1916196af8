"""Timing models with random weights: a step's cost depends on shapes, not on what was learnt."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.config import Config, drafter_settings, target_settings
from dflash_trt.models.layers.weighted import ReadWeight, sources

CONTEXT = 512


def qwen3_manifest(size: str, dtype: str = "bfloat16", **changes: Any) -> Manifest:
    """Qwen3-4B or Qwen3-8B with its released drafter's shape. `changes` replace fields of both configs."""
    hidden, intermediate = {"4B": (2560, 9728), "8B": (4096, 12288)}[size]
    shared = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": hidden, "intermediate_size": intermediate}
    shared |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40960, **changes}
    target = {"num_hidden_layers": 36} | shared
    drafter = {"num_hidden_layers": 5, "num_target_layers": target["num_hidden_layers"], "mask_token_id": 1} | shared
    settings = target_settings(Config(target, "The target")), drafter_settings(Config(drafter, "The drafter"))
    return Manifest.planned(*settings, dtype)


def random_weights(manifest: Manifest, graph: str, device: torch.device) -> ReadWeight:
    module = manifest.module(graph)
    origins = sources(module)

    def read(name: str) -> Tensor:
        if not origins[name].parts:  # it follows from the config
            return origins[name].combine()
        weight = torch.empty_like(module.get_parameter(name), device=device)
        return weight.fill_(1) if weight.dim() == 1 else weight.normal_(0, 0.5 * weight.shape[-1] ** -0.5)

    return read


def fastest(run: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """Seconds for one call, after two to warm up."""
    times = []
    for _ in range(2 + repeats):
        started = time.perf_counter()
        run()
        if device.type == "cuda":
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
    backend = TorchBackend(manifest, {"drafter": random_weights(manifest, "drafter", device)}, limits, device)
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
