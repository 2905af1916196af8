"""How much memory a bundle needs, from its settings alone. `inspect`, the presets and every check use this."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dflash_trt.bundle.limits import DECODE_ROWS, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.errors import DFlashError
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import owned_weights
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, update_width

BUILDER_FACTOR = 3.4  # the peak of TensorRT-RTX's builder in host memory, over the weights of the graph that it builds
_QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "int4": 0.5 + 2 / 64}


@dataclass(frozen=True)
class MemoryPlan:
    weights_bytes: int
    caches_bytes: int
    scratch_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.caches_bytes + self.scratch_bytes

    def __str__(self) -> str:
        parts = {"weights": self.weights_bytes, "caches": self.caches_bytes, "scratch space": self.scratch_bytes}
        listed = ", ".join(f"{size / 1e9:.1f} for {name}" for name, size in parts.items())
        return f"{self.total_bytes / 1e9:.1f} GB ({listed})"


def graph_bytes(manifest: Manifest) -> dict[str, int]:
    """The size of each graph's weights."""

    def size(weight: torch.Tensor, owner: object) -> float:
        is_quantised = isinstance(owner, Linear) and owner.may_be_quantised and weight.dim() == 2
        each = _QUANTIZED_BYTES[manifest.quantization] if is_quantised and manifest.quantization else weight.itemsize
        return weight.numel() * each

    modules = {graph: manifest.module(graph) for graph in manifest.graphs}
    return {g: int(sum(size(weight, owner) for _, weight, owner in owned_weights(m))) for g, m in modules.items()}


def weights_bytes(manifest: Manifest) -> int:
    embedding = manifest.target.vocab_size * manifest.target.hidden_size * manifest.torch_dtype.itemsize
    return embedding + sum(graph_bytes(manifest).values())


def scratch_bytes(stack: StackSettings, states: Sequence[LayerState], limits: Limits, dtype: torch.dtype) -> int:
    """An estimate of what the largest round and the largest chunk of a prompt take on a GPU."""
    limits, rows = limits.on_gpu(states), limits.max_num_seqs * DECODE_ROWS
    # Logits as the head gives them and in float32, then with penalties, and for the drafts and log-probabilities.
    logits = rows * stack.vocab_size * (dtype.itemsize + 3 * 4)
    # A layer's widest activations and the taps, for the most rows that an engine's profile admits.
    widest = 3 * stack.intermediate_size + 16 * stack.hidden_size
    activations = max(rows, limits.prefill_rows * limits.prefill_slots) * widest * dtype.itemsize
    one_layer = max(limits.state_bytes([state], dtype) for state in set(states))  # TensorRT's own attention copies it
    updates = 2 * max(rows, limits.prefill_rows) * update_width(states) * 4  # as layers give them, and joined
    return logits + activations + one_layer + updates


def memory_plan(manifest: Manifest, limits: Limits) -> MemoryPlan:
    states, dtype = manifest.all_state, manifest.torch_dtype
    scratch = scratch_bytes(manifest.target, states, limits, dtype)
    return MemoryPlan(weights_bytes(manifest), limits.state_bytes(states, dtype), scratch)


def require_memory_to_run(manifest: Manifest, limits: Limits, device: torch.device) -> None:
    """Before anything is loaded. On a CPU, running out would get the process killed, with no message."""
    plan, on_gpu = memory_plan(manifest, limits), device.type == "cuda"
    # A Jetson's GPU shares the host's memory, and counts the file cache there as taken.
    is_discrete = on_gpu and not torch.cuda.get_device_properties(device).is_integrated
    available = _gpu_memory(device) if is_discrete else _host_memory()
    if plan.total_bytes - (0 if on_gpu else plan.scratch_bytes) > available:
        raise DFlashError(
            f"This bundle needs {plan}, and {'the GPU' if on_gpu else 'this machine'} has {available / 1e9:.1f} GB. "
            "Lower --max-model-len or --max-num-seqs (with engines, by building again), or export with --quantize."
        )


def build_bytes(manifest: Manifest) -> int:
    return int(BUILDER_FACTOR * max(graph_bytes(manifest).values()))


def require_memory_to_build(manifest: Manifest) -> None:
    if (needed := build_bytes(manifest)) > (available := _host_memory()):
        raise DFlashError(
            f"The builder needs about {needed / 1e9:.1f} GB of host memory, and this machine has {available / 1e9:.1f} "
            "GB with its swap. Add swap, export with --quantize, or run without engines, with --backend torch."
        )


def _gpu_memory(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _host_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total + psutil.swap_memory().total)
