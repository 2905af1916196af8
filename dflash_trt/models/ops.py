"""The operations that the models are made of. The exporter keeps each whole and spells it in ONNX.

B slots, S rows a step, C cache rows, W rows that attention reads, d the head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """In float32 whatever the dtype, since the squares of real activations overflow float16."""
    return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon).to(x.dtype)


def split(x: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return x.split_with_sizes(sizes, dim=-1)


def group(x: Tensor, count: int, size: int) -> Tensor:
    """[B, S, count * size] -> [B, S, count, size]."""
    return x.unflatten(2, (count, size))


def ungroup(x: Tensor) -> Tensor:
    """[B, S, count, size] -> [B, S, count * size]."""
    return x.flatten(2)


def row_numbers(x: Tensor) -> Tensor:
    """0 .. S-1 for x [B, S, ...]."""
    return torch.arange(x.shape[1], device=x.device)


def row_count(x: Tensor) -> Tensor | int:
    return x.shape[1]


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x [B, S, H] at rows [B, R] -> [B, R, H]."""
    return x.gather(1, rows[:, :, None].expand(-1, -1, x.shape[2]))


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    """x [B, S, S] at columns [B, W] -> [B, S, W]."""
    return x.gather(2, columns[:, None, :].expand(-1, x.shape[1], -1))


def shift_rows(x: Tensor, by: int) -> Tensor:
    """Move x [B, S, groups, size] down by some rows, with zeros coming in."""
    return F.pad(x, (0, 0, 0, 0, by, 0))[:, :-by]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the two halves of each head of x [B, S, heads, d] by cos, sin [B, S, d/2]."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def kv_inject(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
    norm_weight: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Norm and rotate key, then write key and value [B, S, kv heads, d] from each slot's position [B].

    The caches [B, kv heads, C, d] are changed in place and returned.
    """
    if key.is_cuda:
        from dflash_trt.kernels import kv_inject as kernel  # Triton is needed only on a GPU

        kernel.kv_inject(key_cache, value_cache, key, value, cos, sin, position, norm_weight, epsilon)
        return key_cache, value_cache
    if norm_weight is not None:
        key = rms_norm(key, norm_weight, epsilon)
    slots = torch.arange(key.shape[0])[:, None]
    rows = position[:, None] + row_numbers(key)
    key_cache[slots, :, rows] = rope(key, cos, sin)
    value_cache[slots, :, rows] = value
    return key_cache, value_cache


def attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, mask: Tensor) -> Tensor:
    """query [B, S, heads, d] over the caches' first W rows under mask [B, 1, S, W] -> [B, S, heads * d]."""
    slots, rows, heads, size = query.shape
    kv_heads, span = key_cache.shape[1], mask.shape[3]
    # Heads that share keys become rows of one head: the fused kernels take a mask only that way.
    folded = query.transpose(1, 2).reshape(slots, kv_heads, -1, size)
    mask = mask.repeat(1, 1, heads // kv_heads, 1)
    mixed = F.scaled_dot_product_attention(folded, key_cache[:, :, :span], value_cache[:, :, :span], mask)
    return mixed.reshape(slots, heads, rows, size).transpose(1, 2).flatten(2)
