"""How much memory a bundle needs, from its settings alone. `inspect`, the presets and every check use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from dflash_trt.backends.runner import MOST_SPANS, captured_batch
from dflash_trt.base.device import STAYS_ON_THE_HOST_BYTES, is_gpu, shares_host_memory
from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import DEPTH_WITHOUT_DRAFTER, Bundle, Manifest
from dflash_trt.bundle.ngram_table import RowLayout
from dflash_trt.bundle.shards import shard_of
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import owned_weights
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import GroupKeys, LayerState, declared_state, update_width
from dflash_trt.models.tower import TowerSettings
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.policy.choice import FEW, FEWEST, Sizes, candidate_plans

BUILDER_FACTOR = 3.4  # the peak of TensorRT-RTX's builder in host memory, over the weights of the graph that it builds
STRIPPED_BUILDER_FACTOR = 0.8  # the same, with placeholders for the weights
NODE_BYTES = 10_000  # of each launch in a CUDA graph, as NVIDIA budgets them
OUR_LAUNCHES, NATIVE_LAUNCHES = 12, 60  # of a layer, with our kernels and without
EXPERTS_LAUNCHES, STREAMS_LAUNCHES = 8, 6  # more, with our kernels, for a layer that has those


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
        tables = manifest.drafter.candidate_head().table_shapes().values() if manifest.drafter else ()
        values = sum(map(math.prod, [(target.vocab_size, target.hidden_size), *tables]))
        return cls(
            target, graphs, manifest.all_state, values, manifest.torch_dtype, manifest.quantization, whole=manifest
        )

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "Footprint":
        return cls.of(bundle.whole or bundle.manifest).among(bundle.manifest.ranks)

    def among(self, ranks: int) -> "Footprint":
        """Give the footprint of the first of so many ranks, which is the fullest."""
        if ranks == self.stack.ranks:
            return self
        if self.whole is None:
            raise SettingError("Only a target is divided among GPUs. Leave out --tensor-parallel-size.")
        shard = Footprint.of(shard_of(self.whole.model_copy(update={"quantization": self.quantization}), ranks))
        return replace(self, stack=shard.stack, graphs=shard.graphs, states=shard.states)

    def of_a_worker(self) -> "Footprint":
        """Give the footprint of a rank after the first, which holds only its shard of the target."""
        return replace(self, graphs=self.graphs[:1], states=declared_state(self.graphs[0]), table_values=0)

    def without_drafter(self) -> "Footprint":
        assert self.whole is not None
        changes = {"drafter": None, "draft_vocab_size": None, "quantization": self.quantization}
        alone = Footprint.of(self.whole.model_copy(update=changes).with_declared_state()).among(self.stack.ranks)
        return replace(
            self, graphs=alone.graphs, states=alone.states, table_values=alone.table_values, whole=alone.whole
        )

    def on(self, device: torch.device) -> "Footprint":
        return replace(self, is_on_a_gpu=is_gpu(device), shares_host_memory=shares_host_memory(device))

    @cached_property
    def _graph_bytes(self) -> list[int]:
        return [self._bytes_of(graph) for graph in self.graphs]

    def _bytes_of(self, graph: nn.Module) -> int:
        total = 0.0
        for _, weight, owner in owned_weights(graph):
            format = owner.format(self.quantization) if isinstance(owner, Linear) and weight.dim() == 2 else None
            total += weight.numel() * (format.bytes_per_weight(self.dtype.itemsize) if format else weight.itemsize)
        return int(total)

    @cached_property
    def ngram_bytes(self) -> int:
        if not (self.whole and self.table_values):
            return 0
        layout = RowLayout.of(self.whole.model_copy(update={"quantization": self.quantization}))
        return layout.table_bytes if layout else 0

    @property
    def weights_bytes(self) -> int:
        return self.table_values * self.dtype.itemsize + self.ngram_bytes + sum(self._graph_bytes)

    @property
    def build_bytes(self) -> int:
        return int(BUILDER_FACTOR * max(self._graph_bytes))

    @property
    def embedding_on_the_host_bytes(self) -> int:
        embedding = self.stack.vocab_size * self.stack.hidden_size * self.dtype.itemsize
        return embedding if self.table_values and self._stays_on_the_host(embedding) else 0

    @property
    def ngrams_on_the_host_bytes(self) -> int:
        """These are pinned beside a GPU. A CPU leaves them in their file."""
        return self.ngram_bytes if self._stays_on_the_host(self.ngram_bytes) or not self.is_on_a_gpu else 0

    @property
    def _tower(self) -> TowerSettings | None:
        return self.whole.target.tower if self.whole and self.table_values else None

    @property
    def tower_on_the_host_bytes(self) -> int:
        """A GPU gets these a matrix at a time, while it reads a picture. The tower is the last graph."""
        return self._graph_bytes[-1] if self._tower and self.is_on_a_gpu and not self.shares_host_memory else 0

    @property
    def bytes_left_on_the_host(self) -> int:
        return self.embedding_on_the_host_bytes + self.ngrams_on_the_host_bytes + self.tower_on_the_host_bytes

    def _stays_on_the_host(self, table_bytes: int) -> bool:
        return table_bytes >= STAYS_ON_THE_HOST_BYTES and not self.shares_host_memory

    def plan(self, limits: Limits) -> MemoryPlan:
        if not self.has_our_kernels:
            limits = limits.without_pool().without_our_kernels(self.states)
        weights, caches = self.weights_bytes - self.bytes_left_on_the_host, limits.state_bytes(self.states, self.dtype)
        if self.stack.ranks > 1 and self.table_values and not self.is_on_a_gpu:  # all ranks share this memory
            other = self.of_a_worker().plan(limits)
            weights += (self.stack.ranks - 1) * other.weights_bytes
            caches += (self.stack.ranks - 1) * other.caches_bytes
        graphs = NODE_BYTES * self._captured_launches(limits) if self.is_on_a_gpu else 0
        return MemoryPlan(weights, caches, self._scratch_bytes(limits), graphs)

    def fits(self, limits: Limits, available: int) -> bool:
        return self.plan(limits).total_bytes <= available

    def _captured_launches(self, limits: Limits) -> int:
        """Count the launches in all CUDA graphs: a round for each number of rows, batch and span, and some prefills."""
        batches = len(_batches(limits))
        if not self.has_our_kernels:
            return batches * MOST_SPANS * len(_row_counts(FEWEST)) * self.stack.layers * NATIVE_LAUNCHES
        layer = OUR_LAUNCHES + EXPERTS_LAUNCHES * bool(getattr(self.stack, "experts", None))
        layer += STREAMS_LAUNCHES * hasattr(self.stack, "streams")
        prefills = len(limits.captured_prefills()) * (self.stack.ranks == 1)
        return (batches * len(_row_counts(FEW)) + prefills) * self.stack.layers * layer + batches * 2000

    def _scratch_bytes(self, limits: Limits) -> int:
        """Estimate a GPU's scratch space: what CUDA graphs keep for the largest round, and other work on top."""
        stack, itemsize, rows = self.stack, self.dtype.itemsize, limits.max_num_seqs * DECODE_ROWS
        # As the head gives them, in float32, with penalties or masks, and for log-probabilities.
        logits = rows * stack.vocab_size * (itemsize + 3 * 4) * (stack.ranks == 1 or self.table_values > 0)
        updates = rows * update_width(self.states) * 4
        hidden_states = (10 + 4 * getattr(stack, "streams", 0)) * stack.hidden_size
        groups = [state.rows(limits.cache_rows, 0) for state in self.states if isinstance(state, GroupKeys)]
        scores = 4 * max(groups, default=0)  # of one indexer at a time
        chunk = limits.prefill_rows * ((3 * stack.intermediate_size + hidden_states) * itemsize + scores)
        if tower := self._tower:  # which never runs during a chunk. An engine keeps a copy of its input and its output
            patches = tower.most_rows * tower.merge**2
            chunk = max(chunk, patches * (2 * tower.intermediate_size + 12 * tower.hidden_size) * itemsize)
            chunk += 2 * (patches * tower.patch_values + tower.most_rows * stack.hidden_size) * itemsize
        kept = logits + updates + self._results_bytes(limits)
        warm_up = logits * self.is_on_a_gpu  # a round runs once before its capture, outside the graphs' memory
        if self.has_our_kernels:
            return kept + max(chunk, warm_up)
        copied = max(limits.state_bytes([state], self.dtype) for state in set(self.states))  # by TensorRT's attention
        chunks_updates = 2 * limits.prefill_rows * update_width(self.states) * 4  # as the layers give them, and joined
        return kept + max(chunks_updates + chunk * limits.prefill_slots, warm_up) + copied

    def _results_bytes(self, limits: Limits) -> int:
        """Count the target's hidden states and taps, which captured rounds keep for each of their shapes."""
        if not (self.is_on_a_gpu and self.whole):
            return 0
        rows = sum(_batches(limits)) * sum(_row_counts(FEW if self.has_our_kernels else FEWEST))
        return rows * (self.stack.hidden_size + self.whole.tap_width) * self.dtype.itemsize


def _batches(limits: Limits) -> set[int]:
    return {min(captured_batch(slots + 1), limits.max_num_seqs) for slots in range(limits.max_num_seqs)}


def _row_counts(sizes: Sizes) -> set[int]:
    return {plan.rows for plan in candidate_plans(DEPTH_WITHOUT_DRAFTER, DECODE_ROWS, sizes, DECODE_ROWS)}


def must_build_without_weights(bundle: Bundle, available: int, can: bool) -> bool:
    """Whether the builder has no room for the weights. A build that has no room either way is refused."""
    whole = Footprint.of_bundle(bundle).build_bytes
    if (least := whole * STRIPPED_BUILDER_FACTOR / BUILDER_FACTOR if can else whole) > available:
        raise DFlashError(
            f"The builder needs about {least / 1e9:.1f} GB of host memory, and this machine has {available / 1e9:.1f} "
            "GB. Export with --quantize, or run without engines, with --backend torch."
        )
    return whole > available
