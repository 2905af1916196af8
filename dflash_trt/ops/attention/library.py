"""Attention for a chunk of a prompt by torch's own kernels, which take no pages. Rounds stay with our kernel.

The cache is read a piece at a time, and the pieces' results are joined by their total weights. So an int8 cache is
never widened whole, and only the chunk's own rows need a mask.
"""

import torch
from torch import Tensor

from dflash_trt.base.device import find_gpu, is_gpu
from dflash_trt.ops.attention import launches, pages
from dflash_trt.ops.attention.attention import Rows, normed_and_rotated, spread_if
from dflash_trt.ops.attention.layout import AttentionSpec, Layout
from dflash_trt.ops.operation import TURN_PROMPT_ROWS

FLASH, CUDNN = "FlashAttention", "cuDNN"
PIECE_ROWS = 8192
FEWEST_QUERIES = 256  # for fewer, launching the pieces would take longer than our kernel


def candidates(spec: AttentionSpec, head_size: int, dtype: torch.dtype) -> dict[str, str]:
    gpu = find_gpu()
    suits = (
        spec.paged
        and not (spec.window or spec.chosen or spec.looks_ahead)
        and dtype.itemsize == 2
        and head_size <= 256
        and head_size % 8 == 0
    )
    if not (suits and gpu and gpu.sm >= 80):
        return {}
    # cuDNN gains only on the cards whose newer tensor cores FlashAttention 2 does not use.
    return dict.fromkeys((FLASH, CUDNN) if 90 <= gpu.sm < 120 else (FLASH,), "torch")


def kv_inject(
    candidate: str,
    spec: AttentionSpec,
    caches: list[Tensor],
    keys: Rows,
    values: Tensor,
    first_row: Tensor,
    queries: Rows,
    layout: Layout,
) -> Tensor:
    """Write the caches and attend as `attention.kv_inject` does, with the library if the step is one long chunk."""
    committed, rows = layout.committed, values.shape[1]
    if committed is None or rows < FEWEST_QUERIES:
        return launches.kv_inject(spec, caches, keys, values, first_row, queries, layout)
    launches.kv_write(spec, caches, keys, values, first_row)
    query = spread_if(spec.rounded, normed_and_rotated(queries, spec.epsilon)).transpose(1, 2)

    def over(start: int, end: int) -> tuple[Tensor, Tensor]:
        words = (pages.read(pool, caches[2], start, end) for pool in caches[:2])
        key, value = (pages.from_words(own, query.dtype, spec.rounded) for own in words)
        return _attend(candidate, query, key, value, spec.scale, is_causal=start == committed)

    mixed, log_total = over(committed, committed + rows)
    mixed = mixed.float()
    for start in range(0, committed, PIECE_ROWS):
        part, log_part = over(start, min(start + PIECE_ROWS, committed))
        share = torch.sigmoid(log_part - log_total)
        mixed.mul_(1 - share).addcmul_(part, share)
        log_total = torch.logaddexp(log_total, log_part)
    if queries.sinks is not None:
        mixed *= torch.sigmoid(log_total - queries.sinks[:, None, None])
    return spread_if(spec.rounded, mixed.transpose(1, 2)).to(query.dtype)


def _attend(
    candidate: str, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """Attend with query [1, heads, Q, d], and give the result and the logarithms [1, heads, Q, 1] of its weights."""
    aten = torch.ops.aten  # the public function does not give those logarithms
    # cuDNN stalls to make a plan for each new shape, so it gets only the commonest.
    if candidate == CUDNN and (query.shape[2], key.shape[2]) == (TURN_PROMPT_ROWS, PIECE_ROWS):
        results = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)
    elif is_gpu(query.device):
        results = aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal, scale=scale)
    else:
        results = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=is_causal, scale=scale)
    return results[0], results[1].reshape(*query.shape[:3], 1)
