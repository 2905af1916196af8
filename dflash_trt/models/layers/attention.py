"""Attention through a KV cache, and the target's form of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor

from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Cache, GroupKeys, History, PagedCache, Ring, Stateful
from dflash_trt.ops.attention import attention, launches
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, Layout, tree_layout
from dflash_trt.ops.attention.operation import AttentionProblem, kv_inject_by
from dflash_trt.ops.operation import TORCH, TunedLayer
from dflash_trt.ops.tree.layout import Lineage

Shared = TypeVar("Shared")


class Attention(Stateful, TunedLayer):
    """Attention without the query, key and value projections, which targets and drafters fuse differently."""

    state: Cache | Ring
    has_sinks = False
    chosen_rows = 0  # that each query attends to, if attention is sparse
    looks_ahead = False  # whether a picture's rows see each other

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__()
        heads: dict[str, Any] = {"kv_heads": settings.kv_heads, "head_size": settings.head_size}
        self.state = Cache(**heads) if window is None else Ring(**heads, window=window)
        self.window, self.head_size, self.rotary_size = window, settings.head_size, settings.rotary_size
        self.scale = settings.attention_scale or settings.head_size**-0.5
        self.query_size, self.key_size = settings.heads * self.head_size, settings.kv_heads * self.head_size
        self.q_norm = RMSNorm(self.head_size, settings.norm_epsilon, settings.norm_offset) if settings.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, settings.norm_epsilon, settings.norm_offset) if settings.qk_norm else None
        self.o_proj = Linear(self.query_size, settings.hidden_size, settings.output_bias)

    @property
    def spec(self) -> AttentionSpec:
        epsilon = self.k_norm.epsilon if self.k_norm else 0.0
        spec = AttentionSpec(epsilon, self.scale, self.window or 0, isinstance(self.state, Ring), self.has_sinks)
        spec = replace(spec, chosen=self.chosen_rows, looks_ahead=self.looks_ahead)
        return replace(spec, paged=True, rounded=self.state.rounded) if isinstance(self.state, PagedCache) else spec

    @property
    def problem(self) -> AttentionProblem:
        heads = self.query_size // self.head_size
        return AttentionProblem(self.spec, heads, self.state.kv_heads, self.head_size, self.rotary_size)

    def by_head(self, projected: Tensor) -> Tensor:
        """Split [B, S, heads * d] into [B, S, heads, d]."""
        return projected.unflatten(2, (projected.shape[2] // self.head_size, self.head_size))

    def queries(self, projected: Tensor, rotation: Rotation) -> Rows:
        return Rows(self.by_head(projected), *rotation, self.q_norm.weight if self.q_norm else None)

    def keys(self, projected: Tensor, rotation: Rotation) -> Rows:
        return Rows(self.by_head(projected), *rotation, self.k_norm.weight if self.k_norm else None)

    def write(self, keys: Rows, value: Tensor, position: Tensor, state: Iterator[Tensor]) -> list[Tensor]:
        """Write a step's keys and value [B, S, kv heads * d] after position [B] tokens. Gives the caches."""
        write = (attention if self.candidate == TORCH else launches).kv_write
        return write(self.spec, self._caches(state), keys, self.by_head(value), self.spec.first_row(position))

    def write_and_attend(
        self, queries: Rows, keys: Rows, value: Tensor, layout: Layout, state: Iterator[Tensor]
    ) -> Tensor:
        """Write a step's keys and value into the caches, and attend with the queries. Gives [B, Q, heads * d]."""
        inject = kv_inject_by(self.candidate)
        caches, first_row = self._caches(state), self.spec.first_row(layout.position)
        return inject(self.spec, caches, keys, self.by_head(value), first_row, queries, layout).flatten(2)

    def _caches(self, state: Iterator[Tensor]) -> list[Tensor]:
        return list(islice(state, 3 if isinstance(self.state, PagedCache) else 2))


@dataclass
class Step:
    """What all of a target's layers know about one step. The shapes are those of `Target.forward`."""

    position: Tensor
    depth: Tensor
    ancestors: Tensor
    span: Tensor
    rotation: Rotation
    full_rotation: Rotation | None = None  # for the layers without a window, if they have their own
    updates: list[Tensor] = field(default_factory=list)  # each [B, S, n], added by the recurrent layers in turn
    placement: Tensor | None = None
    room_for_updates: Tensor | None = None  # [B, S, U], if they are to be written side by side
    committed: int | None = None  # as in `Layout`
    noted: dict[History | GroupKeys, list[Tensor]] = field(default_factory=dict)  # each [B, S, width], by its state
    group_rotation: Rotation | None = None  # at the start of the group that each row would end
    _shared: dict[object, Any] = field(default_factory=dict)

    def shared(self, key: object, make: Callable[[], Shared]) -> Shared:
        """Give the step's value for `key`. The first layer to ask for it makes it, and the others reuse it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @property
    def lineage(self) -> Lineage:
        return self.shared(Lineage, lambda: Lineage(self.depth, self.ancestors))

    def note(self, state: History | GroupKeys, rows: Tensor) -> None:
        self.noted.setdefault(state, []).append(rows)

    def next_update(self, width: int) -> Tensor | None:
        """Give the next recurrent layer's place in `room_for_updates`, or None if there is no such room."""
        room = self.room_for_updates
        return None if room is None else room.narrow(2, len(self.updates) * width, width)

    def layout(self, spec: AttentionSpec) -> Layout:
        def make() -> Layout:
            layout = tree_layout(spec, self.position, self.depth, self.ancestors, self.span, self.placement)
            return replace(layout, committed=self.committed)

        return self.shared((spec.ring, spec.window, spec.looks_ahead), make)


class SelfAttention(Attention):
    """A target's attention. Families differ in what they project, and in what they do with the result."""

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__(settings, window)
        self.qkv_proj = FusedLinear(settings.hidden_size, self.projections(), settings.qkv_bias)

    def projections(self) -> dict[str, int]:
        return {"q_proj": self.query_size, "k_proj": self.key_size, "v_proj": self.key_size}

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        query, key, value = self.qkv_proj.parts(x)
        return self.o_proj(self.attend(query, key, value, step, state))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        step: Step,
        state: Iterator[Tensor],
        layout: Layout | None = None,
    ) -> Tensor:
        """Attend with the projected query, key and value. Each is [B, S, its heads * d], and so is the result."""
        rotation = step.full_rotation if step.full_rotation and self.window is None else step.rotation
        layout = layout or step.layout(self.spec)
        return self.write_and_attend(self.queries(query, rotation), self.keys(key, rotation), value, layout, state)
