"""Keys and values in a pool of pages, [P, kv heads, T, words], which each slot reaches through its row of a table.

A row is kept as 32-bit words, since TensorRT hands a plugin no quantised type. It holds a head's values as they are,
or else rotated and rounded to int8, and then their scale in float32. So whatever moves a row moves its scale too.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_BYTES = 16  # four would do, but rows are loaded 16 bytes at a time


def row_words(head_size: int, dtype: torch.dtype, rounded: bool) -> int:
    return (head_size + SCALE_BYTES if rounded else head_size * dtype.itemsize) // 4


def mixed_together(head_size: int) -> int:
    """Give how many neighbouring values the rotation mixes, which is the largest power of 2 that divides a head."""
    return head_size & -head_size


@cache  # never evicted, since CUDA graphs keep the address
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix]), torch.cat([matrix, -matrix])], dim=1)
    return matrix * size**-0.5


def spread(heads: Tensor) -> Tensor:
    """Rotate [..., d] so that no value stands out. It keeps every product of two heads, and is its own inverse."""
    size = mixed_together(heads.shape[-1])
    return (heads.float().unflatten(-1, (-1, size)) @ _hadamard(size, heads.device)).flatten(-2)


def as_words(heads: Tensor, rounded: bool) -> Tensor:
    """Encode heads [..., d] as a pool's rows, int32 [..., words]."""
    if not rounded:
        return heads.contiguous().view(torch.int32)
    heads = spread(heads)
    scale = heads.abs().amax(-1, keepdim=True) / 127 + 1e-30
    codes = (heads / scale + 0.5).floor().to(torch.int8)
    return torch.cat([codes.view(torch.int32), F.pad(scale, (0, SCALE_BYTES // 4 - 1)).view(torch.int32)], dim=-1)


def from_words(words: Tensor, dtype: torch.dtype, rounded: bool) -> Tensor:
    """Decode a pool's rows into heads. Rounded ones stay `spread`."""
    if not rounded:
        return words.view(dtype)
    size = 4 * words.shape[-1] - SCALE_BYTES
    return (words.view(torch.int8)[..., :size] * words.view(torch.float32)[..., size // 4, None]).to(dtype)


def write(pool: Tensor, block_table: Tensor, rows: Tensor, words: Tensor) -> None:
    """Put words [B, S, kv heads, words] at each slot's rows [B, S]."""
    page_rows = pool.shape[2]
    pool[block_table.gather(1, rows // page_rows), :, rows % page_rows] = words


def read(pool: Tensor, block_table: Tensor, start: int, end: int) -> Tensor:
    """Copy those rows of each slot, as [B, kv heads, end - start, words]."""
    page_rows = pool.shape[2]
    first, skipped = divmod(start, page_rows)
    whole_pages = pool.transpose(0, 1)[:, block_table[:, first : -(-end // page_rows)]].flatten(2, 3)
    return whole_pages[:, :, skipped : skipped + end - start].transpose(0, 1)
