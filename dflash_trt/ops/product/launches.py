"""How the product's kernel is launched, for a round's rows, a batch's and a prompt's."""

import math
import threading
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dflash_trt.ops import launch
from dflash_trt.ops.launch import ceil_div, kernels_of
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.quant.packed import Packed

BLOCKS_FOR_EACH = 2  # multiprocessor, which splitting the inputs aims at
MOST_SPLITS, SHORTEST_SPLIT = 8, 512


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    step: int  # along the inputs
    warps: int
    stages: int


def step_for(inputs: int, groups: int) -> int:
    """For few rows. With more than two groups in a step, Triton would pass the weights through shared memory."""
    return 64 if inputs % 128 or inputs // groups < 64 else 128


def tile_for(rows: int, inputs: int, groups: int, itemsize: int) -> Tile:
    """A round is bound by reading the weights, and a prompt by the arithmetic."""
    if itemsize == 4:
        return Tile(16, 32, 32, 4, 1)
    if rows <= 16:  # small groups make a step short, so it takes more outputs
        return Tile(16, 256 if inputs // groups < 64 else 128, step_for(inputs, groups), 4, 4)
    if rows <= DECODE_ROWS:
        return Tile(32, 128, 64, 4, 4)
    return Tile(64, 64, 64, 4, 3) if rows <= 256 else Tile(128, 128, 64, 8, 3)


def product(x: Tensor, matrix: Packed, added: Tensor | None = None) -> Tensor:
    """As `product.packed_product`, plus what is `added`. Groups of inputs must have a size that is a power of two."""
    flat = x.reshape(-1, x.shape[-1]).contiguous()
    (rows, inputs), (outputs, groups) = flat.shape, matrix.scale.shape
    tile, wanted = tile_for(rows, inputs, groups, x.itemsize), BLOCKS_FOR_EACH * launch.multiprocessors(x.device)
    tiles = ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
    splits = max(1, min(ceil_div(wanted, math.prod(tiles)), MOST_SPLITS, inputs // SHORTEST_SPLIT))
    zeros = matrix.scale if matrix.zero is None else matrix.zero  # without zeros, they are not used
    result = flat.new_empty(rows, outputs)
    partial = flat.new_empty(splits * (splits > 1), rows, outputs, dtype=torch.float32)
    kernels_of("product").product_kernel[(*tiles, splits)](
        *(flat, matrix.codes, matrix.scale, zeros, flat if added is None else added.contiguous()),
        *(result, partial, _arrivals(x.device, wanted), rows),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUPS=groups,
        KIND=matrix.kind,
        HAS_ZEROS=matrix.zero is not None,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        SPLITS=splits,
        ADDS=added is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result.view(*x.shape[:-1], outputs)


def _arrivals(device: torch.device, tiles: int) -> Tensor:
    """A count for each tile that is split, which every launch leaves at 0. Each engine's thread has its own."""
    return _counts(device, tiles, threading.get_ident())


@cache  # never evicted, since CUDA graphs keep the address
def _counts(device: torch.device, tiles: int, thread: int) -> Tensor:
    return torch.zeros(tiles, dtype=torch.int32, device=device)
