"""Attention through a KV cache, and the target's form of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from dflash_trt.kernels.attention import attend, kv_inject, rotate
from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.settings import StackSettings


class Attention(nn.Module):
    """All but the query, key and value projections, which targets and drafters fuse differently."""

    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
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
        first_row: Tensor,
        mask: Tensor,
        state: Iterator[Tensor],
    ) -> Tensor:
        """Write key and value [B, S, kv heads * d] from first_row [B] on, and attend. Gives [B, S, heads * d]."""
        caches = next(state), next(state)
        norm_weight = self.k_norm.weight if self.k_norm else None
        key, value = self.by_head(key), self.by_head(value)
        keys, values = kv_inject(*caches, key, value, *rotation, first_row, norm_weight, self.epsilon)
        return attend(query, keys, values, mask).transpose(1, 2).flatten(2)


@dataclass
class Step:
    """What all of a target's layers know about one step. The shapes are those of `Target.forward`."""

    position: Tensor
    depth: Tensor
    ancestors: Tensor
    span: Tensor
    rotation: Rotation

    @cached_property
    def mask(self) -> Tensor:
        """[B, 1, S, W]: which cache rows each row of the step sees."""
        rows = self.ancestors.shape[1]
        offset = (self.span - self.position[:, None])[:, None]
        columns = torch.where(offset < rows, offset, 0).clamp(min=0).expand(-1, rows, -1)
        related = self.ancestors.int().gather(2, columns).bool()  # older TensorRT gathers no booleans
        return ((offset < 0) | (related & (offset < rows)))[:, None]


class SelfAttention(Attention):
    def __init__(self, settings: StackSettings) -> None:
        super().__init__(settings)
        outputs = {"q_proj": self.query_size, "k_proj": self.key_size, "v_proj": self.key_size}
        self.qkv_proj = FusedLinear(settings.hidden_size, outputs, settings.qkv_bias)

    def forward(self, x: Tensor, step: Step, state: Iterator[Tensor]) -> Tensor:
        query, key, value = self.qkv_proj.parts(x)
        query = self.queries(query, step.rotation)
        return self.o_proj(self.through_cache(query, key, value, step.rotation, step.position, step.mask, state))
