"""How much memory a bundle needs, from its settings alone. `inspect`, the presets and every check use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from dflash_trt.backends.runner import MOST_SPANS
from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.base.machine import device_memory, host_memory, shares_host_memory
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import DEPTH_WITHOUT_DRAFTER, Bundle, Manifest
from dflash_trt.bundle.shares import share_of
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import owned_weights
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, update_width
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.policy.choice import FEW, FEWEST, Sizes, candidate_plans
from dflash_trt.runtime.tables import STAYS_ON_THE_HOST_BYTES

BUILDER_FACTOR = 3.4  # the peak of TensorRT-RTX's builder in host memory, over the weights of the graph that it builds
STRIPPED_BUILDER_FACTOR = 0.8  # the same, with placeholders for the weights
NODE_BYTES = 10_000  # of each launch in a CUDA graph, as NVIDIA budgets them
OUR_LAUNCHES, EXPERTS_LAUNCHES, NATIVE_LAUNCHES = 12, 16, 60  # of a layer: with our kernels, more for experts, without


@dataclass(frozen=True)
class MemoryPlan:
    weights_bytes: int
    caches_bytes: int
    scratch_bytes: int
    graphs_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.caches_bytes + self.scratch_bytes + self.graphs_bytes

    def __str__(self) -> str:
        parts = {"weights": self.weights_bytes, "caches": self.caches_bytes, "scratch space": self.scratch_bytes}
        parts |= {"CUDA graphs": self.graphs_bytes} if self.graphs_bytes else {}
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
    is_on_a_gpu: bool = True
    shares_host_memory: bool = False  # as a Jetson's GPU does
    whole: Manifest | None = None  # of which these are the first rank's models, if the target is among them

    @classmethod
    def of(cls, manifest: Manifest) -> "Footprint":
        target, graphs = manifest.target, [manifest.module(graph) for graph in manifest.graphs]
        stored = manifest.drafter.candidate_head().stored_tables() if manifest.drafter else {}
        tables = [shape for _, shape in stored.values()]
        values = sum(map(math.prod, [(target.vocab_size, target.hidden_size), *tables]))
        return cls(
            target, graphs, manifest.all_state, values, manifest.torch_dtype, manifest.quantization, whole=manifest
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Footprint":
        return cls.of(bundle.whole or bundle.manifest).among(bundle.manifest.ranks)

    def among(self, ranks: int) -> "Footprint":
        """That of the first of so many ranks, which is the fullest."""
        if ranks == self.stack.ranks:
            return self
        if self.whole is None:
            raise SettingError("Only a target is divided among GPUs. Leave out --tensor-parallel-size.")
        share = Footprint.of(share_of(self.whole.model_copy(update={"quantization": self.quantization}), ranks))
        return replace(self, stack=share.stack, graphs=share.graphs, states=share.states)

    def of_a_follower(self) -> "Footprint":
        """It holds only its share of the target."""
        return replace(self, graphs=self.graphs[:1], states=self.states[: self.stack.layers], table_values=0)

    def on(self, device: torch.device | None) -> "Footprint":
        is_gpu = device is not None and device.type != "cpu"
        return replace(self, is_on_a_gpu=is_gpu, shares_host_memory=device is None or shares_host_memory(device))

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

    @property
    def bytes_left_on_the_host(self) -> int:
        embedding = self.stack.vocab_size * self.stack.hidden_size * self.dtype.itemsize
        stays = self.table_values and embedding >= STAYS_ON_THE_HOST_BYTES and not self.shares_host_memory
        return embedding if stays else 0

    def plan(self, limits: Limits) -> MemoryPlan:
        if not self.has_our_kernels:
            limits = limits.without_pool().without_our_kernels(self.states)
        weights, caches = self.weights_bytes - self.bytes_left_on_the_host, limits.state_bytes(self.states, self.dtype)
        if self.stack.ranks > 1 and self.table_values and not self.is_on_a_gpu:  # all ranks share this memory
            other = self.of_a_follower().plan(limits)
            weights += (self.stack.ranks - 1) * other.weights_bytes
            caches += (self.stack.ranks - 1) * other.caches_bytes
        graphs = NODE_BYTES * self._captured_launches(limits) if self.is_on_a_gpu else 0
        return MemoryPlan(weights, caches, self._scratch_bytes(limits), graphs)

    def _captured_launches(self, limits: Limits) -> int:
        """The target is captured for each number of rows, batch and span."""
        batches = (limits.max_num_seqs - 1).bit_length() + 1
        if not self.has_our_kernels:
            return batches * MOST_SPANS * len(_row_counts(FEWEST)) * self.stack.layers * NATIVE_LAUNCHES
        layer = OUR_LAUNCHES + EXPERTS_LAUNCHES * bool(getattr(self.stack, "experts", None))
        return batches * (len(_row_counts(FEW)) * self.stack.layers * layer + 2000)

    def _scratch_bytes(self, limits: Limits) -> int:
        """On a GPU. CUDA graphs keep what the largest round takes, and a chunk of a prompt comes on top."""
        stack, itemsize, rows = self.stack, self.dtype.itemsize, limits.max_num_seqs * DECODE_ROWS
        # As the head gives them, in float32, with penalties or masks, and for log-probabilities.
        logits = rows * stack.vocab_size * (itemsize + 3 * 4) * (stack.ranks == 1 or self.table_values > 0)
        updates = rows * update_width(self.states) * 4
        chunk = limits.prefill_rows * (3 * stack.intermediate_size + 16 * stack.hidden_size) * itemsize
        if self.has_our_kernels:
            return logits + updates + chunk
        copied = max(limits.state_bytes([state], self.dtype) for state in set(self.states))  # by TensorRT's attention
        chunks_updates = 2 * limits.prefill_rows * update_width(self.states) * 4  # as the layers give them, and joined
        return logits + updates + chunks_updates + chunk * limits.prefill_slots + copied


def _row_counts(sizes: Sizes) -> set[int]:
    return {plan.rows for plan in candidate_plans(DEPTH_WITHOUT_DRAFTER, DECODE_ROWS, sizes, DECODE_ROWS)}


def require_memory_to_run(bundle: Bundle, limits: Limits, device: torch.device) -> None:
    """Before anything is loaded. On a CPU, running out would get the process killed, with no message."""
    on_gpu = device.type != "cpu"
    footprint = replace(
        Footprint.of_bundle(bundle).on(device), has_our_kernels=bool(limits.max_total_tokens) or not on_gpu
    )
    plan, available = footprint.plan(limits), device_memory(device)
    if plan.weights_bytes + plan.caches_bytes + on_gpu * plan.scratch_bytes > available:
        raise DFlashError(
            f"This bundle needs {plan}, and {'the GPU' if on_gpu else 'this machine'} has {available / 1e9:.1f} GB. "
            "Lower --max-model-len or --max-num-seqs (with engines, by building again), export with --quantize, "
            "or use more GPUs with --tensor-parallel-size."
        )


def must_build_without_weights(bundle: Bundle, can: bool) -> bool:
    """Whether the builder has no room for the weights. A build that has no room either way is refused."""
    whole, available = Footprint.of_bundle(bundle).build_bytes, host_memory()
    if (least := whole * STRIPPED_BUILDER_FACTOR / BUILDER_FACTOR if can else whole) > available:
        raise DFlashError(
            f"The builder needs about {least / 1e9:.1f} GB of host memory, and this machine has {available / 1e9:.1f} "
            "GB. Export with --quantize, or run without engines, with --backend torch."
        )
    if whole > available:
        log.info("Host memory is short, so the engines will get their weights from the bundle as they load.")
    return whole > available
