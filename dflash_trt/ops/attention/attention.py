"""`KvInject`, the whole of attention, in torch: the norms, RoPE, the cache write, and attention itself.

B is slots, S the rows written in a step, Q those of them that are queries, C the rows of a cache, W the rows that
attention reads, and d the head size. While a model is being exported, each function becomes one ONNX node.
"""

from contextlib import nullcontext
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.attention import pages
from dflash_trt.ops.attention.layout import AttentionSpec, Layout

_WITHOUT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it stalls to make a plan for each new shape


@dataclass
class Rows:
    """The keys or the queries of a step, as their projection gives them."""

    heads: Tensor  # [B, S or Q, heads, d]
    cos: Tensor  # [B, S or Q, r / 2], where RoPE turns the first r values of a head
    sin: Tensor
    norm_weight: Tensor | None  # [d]
    sinks: Tensor | None = None  # [heads]: for queries, a score that takes its share of the softmax and has no value


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to x [B, S, heads, d]. Of a head's first r values, value j is paired with value j + r / 2."""
    half = cos.shape[2]
    first, second, rest = x.split([half, half, x.shape[3] - 2 * half], dim=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def normed_and_rotated(rows: Rows, epsilon: float) -> Tensor:
    x = rows.heads
    if rows.norm_weight is not None:
        x = F.rms_norm(x.float(), rows.norm_weight.shape, rows.norm_weight, epsilon).to(x.dtype)
    return rotate(x, rows.cos, rows.sin)


def kv_write(spec: AttentionSpec, caches: list[Tensor], keys: Rows, values: Tensor, first_row: Tensor) -> list[Tensor]:
    """Write keys and values [B, S, kv heads, d] into the two caches [B, kv heads, C, d], from first_row [B] on.

    If they are paged, they are two pools and their table.
    """
    if torch.compiler.is_exporting():
        inputs = [*caches, keys.heads, values, keys.cos, keys.sin, first_row, keys.norm_weight]
        return _onnx_node("KvWrite", spec, inputs, like=caches)
    slots = torch.arange(len(values), device=values.device)[:, None]
    rows = first_row[:, None] + torch.arange(values.shape[1], device=values.device)
    for cache, heads in zip(caches, (normed_and_rotated(keys, spec.epsilon), values), strict=False):
        if spec.paged:
            pages.write(cache, caches[2], rows, pages.as_words(heads, spec.rounded))
        else:
            cache[slots, :, rows] = heads
    return caches


def kv_inject(
    spec: AttentionSpec,
    caches: list[Tensor],
    keys: Rows,
    values: Tensor,
    first_row: Tensor,
    queries: Rows,
    layout: Layout,
) -> Tensor:
    """Write the caches as `kv_write` does, and attend over them, which gives [B, Q, heads, d]."""
    mask = layout.mask()
    if torch.compiler.is_exporting():
        written = [*caches, keys.heads, values, keys.cos, keys.sin, first_row]
        read = [queries.heads, queries.cos, queries.sin, layout.position, layout.first_query, layout.depth, layout.sees]
        inputs = [*written, *read, mask, layout.chosen, queries.sinks, keys.norm_weight, queries.norm_weight]
        return _onnx_node("KvInject", spec, inputs, like=[*caches, queries.heads])[2]
    kv_write(spec, caches, keys, values, first_row)
    key_cache, value_cache = _first_rows(spec, caches, mask.shape[3], first_row + values.shape[1], values.dtype)
    query = spread_if(spec.rounded, normed_and_rotated(queries, spec.epsilon)).transpose(1, 2)
    slots, heads, _, size = query.shape
    kv_heads = key_cache.shape[1]
    # Heads that share keys become rows of one head: the fused kernels take a mask only that way.
    folded, mask = query.reshape(slots, kv_heads, -1, size), mask.repeat(1, 1, heads // kv_heads, 1)
    if queries.sinks is not None:
        sinks = queries.sinks[:, None].expand(query.shape[:3]).reshape(slots, kv_heads, -1, 1)
        scores = (folded @ key_cache.mT).float().mul_(spec.scale).masked_fill_(~mask, -torch.inf)
        mixed = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1].to(query.dtype) @ value_cache
    else:
        with sdpa_kernel(_WITHOUT_CUDNN) if is_gpu(query.device) else nullcontext():
            mixed = F.scaled_dot_product_attention(folded, key_cache, value_cache, mask, scale=spec.scale)
    return spread_if(spec.rounded, mixed.reshape(query.shape).transpose(1, 2))


def all_to_all(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Let all of a picture's patches [1, P, heads, d] attend to each other."""
    heads, size = [x.transpose(1, 2) for x in (query, key, value)], query.shape[3]
    # Fused attention takes heads whose size is a multiple of 16. Unfused, the scores would take gigabytes.
    if size % 16 and query.dtype != torch.float32:
        heads = [torch.cat([x, torch.zeros_like(x[..., : -size % 16])], dim=3) for x in heads]
    if is_gpu(query.device) and heads[0].shape[3] % 8 == 0:  # which never falls back
        attended = torch.ops.aten._scaled_dot_product_efficient_attention(*heads, None, False, scale=scale)[0]
    else:
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], scale=scale)
    return attended[..., :size].transpose(1, 2)


def _first_rows(spec: AttentionSpec, caches: list[Tensor], span: int, end: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Read the keys and the values, each [B, kv heads, span, d]. No row from end [B] on is seen."""
    if not spec.paged:
        return [cache[:, :, :span] for cache in caches]
    is_junk = (torch.arange(span, device=end.device) >= end[:, None])[:, None, :, None]  # which may be NaN
    words = (pages.read(pool, caches[2], 0, span).masked_fill_(is_junk, 0) for pool in caches[:2])
    return [pages.from_words(own, dtype, spec.rounded) for own in words]


def spread_if(rounded: bool, heads: Tensor) -> Tensor:
    return pages.spread(heads).to(heads.dtype) if rounded else heads


def _onnx_node(name: str, spec: AttentionSpec, inputs: list[Tensor | None], like: list[Tensor]) -> list[Tensor]:
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"dflash::{name}",
        [tensor for tensor in inputs if tensor is not None],
        {field: float(value) for field, value in asdict(spec).items()},
        dtypes=[tensor.dtype for tensor in like],
        shapes=[tensor.shape for tensor in like],
        version=1,
    )
    return list(outputs)
