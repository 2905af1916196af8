"""Attention through a KV cache, and the target's form of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor

from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Cache, PagedCache, Ring, Stateful, attention_state
from dflash_trt.ops.attention import attention, launches
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, Layout, tree_layout
from dflash_trt.ops.attention.operation import AttentionTrial
from dflash_trt.ops.operation import TORCH, Operating

Shared = TypeVar("Shared")


class Attention(Stateful, Operating):
    """All but the query, key and value projections, which targets and drafters fuse differently."""

    state: Cache | Ring
    has_sinks = False

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__()
        self.state, self.window = attention_state(settings, window), window
        self.head_size, self.rotary_size = settings.head_size, settings.rotary_size
        self.scale = settings.attention_scale or settings.head_size**-0.5
        self.query_size, self.key_size = settings.heads * self.head_size, settings.kv_heads * self.head_size
        self.q_norm = RMSNorm(self.head_size, settings.norm_epsilon, settings.norm_offset) if settings.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, settings.norm_epsilon, settings.norm_offset) if settings.qk_norm else None
        self.o_proj = Linear(self.query_size, settings.hidden_size, settings.output_bias)

    @property
    def spec(self) -> AttentionSpec:
        epsilon = self.k_norm.epsilon if self.k_norm else 0.0
        spec = AttentionSpec(epsilon, self.scale, self.window or 0, isinstance(self.state, Ring), self.has_sinks)
        return replace(spec, paged=True, rounded=self.state.rounded) if isinstance(self.state, PagedCache) else spec

    @property
    def trial(self) -> AttentionTrial:
        heads = self.query_size // self.head_size
        return AttentionTrial(self.spec, heads, self.state.kv_heads, self.head_size, self.rotary_size)

    def by_head(self, projected: Tensor) -> Tensor:
        """[B, S, heads * d] -> [B, S, heads, d]."""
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
        """Gives [B, Q, heads * d]."""
        inject = (attention if self.candidate == TORCH else launches).kv_inject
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
    room_for_updates: Tensor | None = None  # [B, S, U], if they are to be written side by side
    _shared: dict[object, Any] = field(default_factory=dict)

    def shared(self, key: object, make: Callable[[], Shared]) -> Shared:
        """What the first layer to ask for it makes, and the others reuse."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def next_update(self, width: int) -> Tensor | None:
        """Its place in that room."""
        room = self.room_for_updates
        return None if room is None else room.narrow(2, len(self.updates) * width, width)

    def rotation_for(self, window: int | None) -> Rotation:
        return self.full_rotation if self.full_rotation and window is None else self.rotation

    def layout(self, spec: AttentionSpec) -> Layout:
        make = partial(tree_layout, spec, self.position, self.depth, self.ancestors, self.span)
        return self.shared((spec.ring, spec.window), make)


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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        """Each is [B, S, its heads * d], and so is the result."""
        rotation, layout = step.rotation_for(self.window), step.layout(self.spec)
        return self.write_and_attend(self.queries(query, rotation), self.keys(key, rotation), value, layout, state)
