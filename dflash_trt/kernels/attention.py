"""The three steps of attention in torch. While a model is being exported, each becomes one ONNX operation.

B is slots, S the rows of a step, C the rows of a cache, W the rows that attention reads, and d the head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: rotate the two halves of each head of x [B, heads, S, d] by cos and sin [B, S, d / 2]."""
    if torch.compiler.is_exporting():
        return torch.onnx.ops.symbolic("RotaryEmbedding", (x, cos, sin), dtype=x.dtype, shape=x.shape)
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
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
    inputs = [key_cache, value_cache, key, value, cos, sin, position]
    if torch.compiler.is_exporting():
        # TensorRT prefers a plugin to a function of the same name only if the node has the two plugin attributes.
        key_cache, value_cache = torch.onnx.ops.symbolic_multi_out(
            "dflash::KvInject",
            inputs if norm_weight is None else [*inputs, norm_weight],
            {"epsilon": epsilon, "plugin_namespace": "", "plugin_version": "1"},
            dtypes=[key.dtype] * 2,
            shapes=[key_cache.shape] * 2,
            version=1,
        )
    elif key.is_cuda:
        from dflash_trt.kernels import kv_inject as kernel  # Triton is needed only on a GPU

        kernel.kv_inject(key_cache, value_cache, key, value, cos, sin, position, norm_weight, epsilon)
    else:
        if norm_weight is not None:
            key = F.rms_norm(key.float(), norm_weight.shape, norm_weight, epsilon).to(key.dtype)
        slots = torch.arange(key.shape[0])[:, None]
        rows = position[:, None] + torch.arange(key.shape[1])
        key_cache[slots, :, rows] = rotate(key.transpose(1, 2), cos, sin).transpose(1, 2)
        value_cache[slots, :, rows] = value
    return key_cache, value_cache


def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor, mask: Tensor) -> Tensor:
    """query [B, heads, S, d] over the caches' first W rows, under mask [B, 1, S, W]. Gives [B, heads, S, d]."""
    keys, values = key_cache[:, :, : mask.shape[3]], value_cache[:, :, : mask.shape[3]]
    if torch.compiler.is_exporting():
        return torch.onnx.ops.symbolic("Attention", (query, keys, values, mask), dtype=query.dtype, shape=query.shape)
    slots, heads, _, size = query.shape
    kv_heads = keys.shape[1]
    # Heads that share keys become rows of one head: the fused kernels take a mask only that way.
    folded = query.reshape(slots, kv_heads, -1, size)
    mixed = F.scaled_dot_product_attention(folded, keys, values, mask.repeat(1, 1, heads // kv_heads, 1))
    return mixed.reshape(query.shape)
