"""The parts that target and drafter share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models import ops
from dflash_trt.models.settings import StackSettings

# For each layer its keys and values, [B, kv heads, C, head size], owned by the caller.
Caches = Sequence[tuple[Tensor, Tensor]]
Rotation = tuple[Tensor, Tensor]


def empty_caches(
    settings: StackSettings, slots: int, rows: int, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """[layers, 2, slots, kv heads, rows, head size]. Zeros, since even a masked NaN spoils attention."""
    shape = (settings.layers, 2, slots, settings.kv_heads, rows, settings.head_size)
    return torch.zeros(shape, dtype=dtype, device=device)


def by_layer(caches: Tensor) -> Caches:
    return [(layer[0], layer[1]) for layer in caches]


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class Rope(nn.Module):
    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.empty(head_size // 2), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        """positions [B, S] -> cos and sin [B, S, head size / 2]."""
        angles = ops.cast(positions, torch.float32)[:, :, None] * self.frequencies
        return ops.cast(torch.cos(angles) * self.scale, dtype), ops.cast(torch.sin(angles) * self.scale, dtype)


class Layer(nn.Module):
    """A decoder layer but for its query, key and value projections, which the two models fuse differently."""

    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        self.settings = s = settings
        self.query_size, self.key_size = s.heads * s.head_size, s.kv_heads * s.head_size
        self.input_layernorm = RMSNorm(s.hidden_size, s.norm_epsilon)
        self.q_norm = RMSNorm(s.head_size, s.norm_epsilon) if s.qk_norm else None
        self.k_norm = RMSNorm(s.head_size, s.norm_epsilon) if s.qk_norm else None
        self.o_proj = Linear(self.query_size, s.hidden_size, s.output_bias)
        self.post_attention_layernorm = RMSNorm(s.hidden_size, s.norm_epsilon)
        self.gate_up_proj = Linear(s.hidden_size, 2 * s.intermediate_size, s.mlp_bias)
        self.down_proj = Linear(s.intermediate_size, s.hidden_size, s.mlp_bias)

    def queries(self, projected: Tensor, rotation: Rotation) -> Tensor:
        """[B, S, heads * d] -> [B, S, heads, d], normed and rotated."""
        query = ops.group(projected, self.settings.heads, self.settings.head_size)
        return ops.rope(self.q_norm(query) if self.q_norm else query, *rotation)

    def inject(
        self, cache: tuple[Tensor, Tensor], key: Tensor, value: Tensor, rotation: Rotation, position: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write key and value [B, S, kv heads * d] into this layer's cache."""
        s = self.settings
        key, value = ops.group(key, s.kv_heads, s.head_size), ops.group(value, s.kv_heads, s.head_size)
        norm_weight = self.k_norm.weight if self.k_norm else None
        written = ops.kv_inject(cache[0], cache[1], key, value, *rotation, position, norm_weight, s.norm_epsilon)
        return written[0], written[1]

    def mlp(self, x: Tensor) -> Tensor:
        halves = ops.split(self.gate_up_proj(x), (self.settings.intermediate_size,) * 2)
        return self.down_proj(F.silu(halves[0]) * halves[1])


class Head(nn.Module):
    def __init__(self, hidden_size: int, vocab_size: int) -> None:
        super().__init__()
        self.lm_head = Linear(hidden_size, vocab_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """hidden [N, H] -> float32 logits [N, V]."""
        return ops.cast(self.lm_head(hidden), torch.float32)
