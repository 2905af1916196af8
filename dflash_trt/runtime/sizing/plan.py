"""How much memory a bundle needs, from its settings alone. `inspect`, the presets and every check use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import device_memory, host_memory
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import owned_weights
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, update_width
from dflash_trt.ops.rows import DECODE_ROWS

BUILDER_FACTOR = 3.4  # the peak of TensorRT-RTX's builder in host memory, over the weights of the graph that it builds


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


@dataclass(frozen=True)
class Footprint:
    """Everything that decides how much memory some models take."""

    stack: StackSettings  # the largest of them
    graphs: Sequence[nn.Module]  # without their weights
    states: Sequence[LayerState]
    table_values: int  # in the embedding, and whatever else a round looks up
    dtype: torch.dtype
    quantization: str | None
    has_our_kernels: bool = True  # as torch and the plugins have. TensorRT's own operators take more

    @classmethod
    def of(cls, manifest: Manifest) -> "Footprint":
        target, graphs = manifest.target, [manifest.module(graph) for graph in manifest.graphs]
        stored = manifest.drafter.candidate_head().stored_tables() if manifest.drafter else {}
        tables = [shape for _, shape in stored.values()]
        values = sum(map(math.prod, [(target.vocab_size, target.hidden_size), *tables]))
        return cls(target, graphs, manifest.all_state, values, manifest.torch_dtype, manifest.quantization)

    @cached_property
    def _graph_bytes(self) -> list[int]:
        return [self._bytes_of(graph) for graph in self.graphs]

    def _bytes_of(self, graph: nn.Module) -> int:
        total = 0.0
        for _, weight, owner in owned_weights(graph):
            format = owner.format(self.quantization) if isinstance(owner, Linear) and weight.dim() == 2 else None
            total += weight.numel() * (format.bytes_per_weight(self.dtype.itemsize) if format else weight.itemsize)
        return int(total)

    @property
    def weights_bytes(self) -> int:
        return self.table_values * self.dtype.itemsize + sum(self._graph_bytes)

    @property
    def build_bytes(self) -> int:
        return int(BUILDER_FACTOR * max(self._graph_bytes))

    def plan(self, limits: Limits) -> MemoryPlan:
        return MemoryPlan(self.weights_bytes, limits.state_bytes(self.states, self.dtype), self._scratch_bytes(limits))

    def _scratch_bytes(self, limits: Limits) -> int:
        """An estimate of what the largest round and the largest chunk of a prompt take on a GPU."""
        stack, states, itemsize = self.stack, self.states, self.dtype.itemsize
        limits, rows = limits.on_gpu(), limits.max_num_seqs * DECODE_ROWS
        # Logits as the head gives them, in float32, with penalties or masks, and for drafts or log-probabilities.
        logits = rows * stack.vocab_size * (itemsize + 3 * 4)
        # A layer's widest activations and the taps, for the most rows that an engine's profile admits.
        widest = 3 * stack.intermediate_size + 16 * stack.hidden_size
        activations = max(rows, limits.prefill_rows * limits.prefill_slots) * widest * itemsize
        one_layer = max(
            limits.state_bytes([state], self.dtype) for state in set(states)
        )  # TensorRT's attention copies it
        updates = 2 * max(rows, limits.prefill_rows) * update_width(states) * 4  # as layers give them, and joined
        return logits + activations + one_layer + updates


def require_memory_to_run(manifest: Manifest, limits: Limits, device: torch.device) -> None:
    """Before anything is loaded. On a CPU, running out would get the process killed, with no message."""
    plan, on_gpu = Footprint.of(manifest).plan(limits), device.type == "cuda"
    available = device_memory(device)
    if plan.total_bytes - (0 if on_gpu else plan.scratch_bytes) > available:
        raise DFlashError(
            f"This bundle needs {plan}, and {'the GPU' if on_gpu else 'this machine'} has {available / 1e9:.1f} GB. "
            "Lower --max-model-len or --max-num-seqs (with engines, by building again), or export with --quantize."
        )


def require_memory_to_build(manifest: Manifest) -> None:
    if (needed := Footprint.of(manifest).build_bytes) > (available := host_memory()):
        raise DFlashError(
            f"The builder needs about {needed / 1e9:.1f} GB of host memory, and this machine has {available / 1e9:.1f} "
            "GB with its swap. Add swap, export with --quantize, or run without engines, with --backend torch."
        )
