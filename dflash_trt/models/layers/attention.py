"""Attention through a KV cache, and the target's form of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dflash_trt.kernels.attention import attend, kv_inject, rotate
from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import LayerState, Stateful, attention_state


class Attention(Stateful):
    """All but the query, key and value projections, which targets and drafters fuse differently."""

    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__()
        self.state = attention_state(settings, window)
        self.head_size, self.epsilon = settings.head_size, settings.norm_epsilon
        self.query_size, self.key_size = settings.heads * self.head_size, settings.kv_heads * self.head_size
        self.q_norm = RMSNorm(self.head_size, self.epsilon) if settings.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, self.epsilon) if settings.qk_norm else None
        self.o_proj = Linear(self.query_size, settings.hidden_size, settings.output_bias)

    def by_head(self, projected: Tensor) -> Tensor:
        """[B, S, heads * d] -> [B, S, heads, d]."""
        return projected.unflatten(2, (projected.shape[2] // self.head_size, self.head_size))

    def queries(self, projected: Tensor, rotation: Rotation) -> Tensor:
        """[B, S, heads * d] -> [B, heads, S, d], normed and rotated."""
        query = self.by_head(projected)
        return rotate((self.q_norm(query) if self.q_norm else query).transpose(1, 2), *rotation)

    def through_cache(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: Rotation,
        position: Tensor,
        mask: Tensor,
        state: Iterator[Tensor],
    ) -> Tensor:
        """Write key and value [B, S, kv heads * d] after position [B] tokens, and attend. Gives [B, S, heads * d]."""
        caches = next(state), next(state)
        norm_weight = self.k_norm.weight if self.k_norm else None
        key, value = self.by_head(key), self.by_head(value)
        keys, values = kv_inject(
            *caches, key, value, *rotation, self.state.first_row(position), norm_weight, self.epsilon
        )
        return attend(query, keys, values, mask).transpose(1, 2).flatten(2)


@dataclass
class Step:
    """What all of a target's layers know about one step. The shapes are those of `Target.forward`."""

    position: Tensor
    depth: Tensor
    ancestors: Tensor
    span: Tensor
    rotation: Rotation
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def mask(self, state: LayerState, window: int | None) -> Tensor:
        """[B, 1, S, W]: which rows of such a cache each row of the step sees."""
        if (state, window) not in self._masks:
            self._masks[state, window] = self._make_mask(state, window)
        return self._masks[state, window]

    def _make_mask(self, state: LayerState, window: int | None) -> Tensor:
        rows, depth, ancestors = self.depth.shape[1], self.depth[:, :, None], self.ancestors
        offsets = state.offsets(self.position, self.span, rows)[:, None]
        committed = offsets < 0
        if window is not None:
            ancestors = ancestors & (depth - self.depth[:, None] < window)
            committed = committed & ((depth - offsets < window) | is_unread(offsets, rows - 1))
        columns = torch.where(offsets < rows, offsets, 0).clamp(min=0).expand(-1, rows, -1)
        related = ancestors.int().gather(2, columns).bool()  # older TensorRT gathers no booleans
        return (committed | (related & (offsets >= 0) & (offsets < rows)))[:, None]


def is_unread(offsets: Tensor, step_row: Tensor | int) -> Tensor:
    """Whether attention stops reading before that row of the step, as it may for an idle slot.

    Such a slot's results are not used. But a window could leave it nothing to see, and it would write NaNs.
    """
    return offsets[..., -1:] < step_row


class SelfAttention(Attention):
    def __init__(self, settings: StackSettings, window: int | None) -> None:
        super().__init__(settings, window)
        self.window = window
        outputs = {"q_proj": self.query_size, "k_proj": self.key_size, "v_proj": self.key_size}
        self.qkv_proj = FusedLinear(settings.hidden_size, outputs, settings.qkv_bias)

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        query, key, value = self.qkv_proj.parts(x)
        query = self.queries(query, step.rotation)
        mask = step.mask(self.state, self.window)
        return self.o_proj(self.through_cache(query, key, value, step.rotation, step.position, mask, state))
