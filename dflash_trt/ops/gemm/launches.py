"""How the product's kernel is launched, for a round's rows, a batch's and a prompt's."""

import threading
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dflash_trt.base.device import multiprocessors, shared_memory
from dflash_trt.ops.launch import ceil_div, kernels_of
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed

MOST_SPLITS, SHORTEST_SPLIT = 8, 512
MOST_SPLIT_TILES = 4096
STARTING_INPUTS = 256  # that a block could multiply in the time that it takes to start and to end


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    step: int  # along the inputs
    warps: int
    stages: int


def step_for(inputs: int, groups: int) -> int:
    """Choose the step for few rows. With over two groups in one, Triton would pass weights through shared memory."""
    return 64 if inputs % 128 or inputs // groups < 64 else 128


def tile_for(rows: int, inputs: int, groups: int, itemsize: int) -> Tile:
    """Choose the tile for so many rows. A round is bound by reading the weights, and a prompt by the arithmetic."""
    if itemsize == 4:
        return Tile(16, 32, 32, 4, 1)
    if rows <= DECODE_ROWS:  # with four warps, Hopper would use `wgmma`, and load the codes a byte at a time
        return Tile(16, 64, step_for(inputs, groups), 2, 3) if rows <= 16 else Tile(32, 64, 64, 2, 3)
    return Tile(64, 64, 64, 4, 3) if rows <= 256 else Tile(128, 128, 64, 8, 3)


def resident_blocks(tile: Tile, bits: int, device: torch.device) -> int:
    """Give how many thread blocks the GPU runs at once, or a little fewer. One more would start a second wave."""
    if tile.warps > 2:
        return 2 * multiprocessors(device)
    buffers = (tile.stages - 1) * tile.step * (tile.columns * bits // 8 + tile.rows * 2)
    # No tile takes under 16 kB, since results pass through there too. Registers hold six blocks.
    return multiprocessors(device) * min(6, shared_memory(device) // (max(buffers, 16 << 10) + 2048))


def split_tiles(
    rows: int, inputs: int, scales: tuple[int, int], bits: int, itemsize: int, device: torch.device
) -> tuple[Tile, int]:
    """Choose the tile and the splits of the inputs, for a matrix with scales [outputs, groups]."""
    tile = tile_for(rows, inputs, scales[1], itemsize)
    tiles, resident = ceil_div(rows, tile.rows) * ceil_div(scales[0], tile.columns), resident_blocks(tile, bits, device)
    most = max(1, min(MOST_SPLITS, inputs // SHORTEST_SPLIT))
    if tiles <= resident:
        return tile, min(most, resident // tiles)
    if rows > DECODE_ROWS or tiles > min(3 * resident, MOST_SPLIT_TILES):  # the partial results would cost more
        return tile, 1

    def cost(splits: int) -> float:
        """A last wave takes nearly as long as a full one, however few blocks it has."""
        return ceil_div(tiles * splits, resident) * (inputs / splits + STARTING_INPUTS)

    return tile, min(range(1, most + 1), key=cost)


def gemm(x: Tensor, matrix: Packed, added: Tensor | None = None) -> Tensor:
    """Multiply x by the matrix, and add what is `added`. The size of a group of inputs must be a power of two."""
    flat = x.reshape(-1, x.shape[-1]).contiguous()
    (rows, inputs), (outputs, groups) = flat.shape, matrix.scale.shape
    tile, splits = split_tiles(rows, inputs, (outputs, groups), KINDS[matrix.kind].bits, x.itemsize, x.device)
    tiles = ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
    zeros = matrix.scale if matrix.zero is None else matrix.zero  # without zeros, they are not used
    result = flat.new_empty(rows, outputs)
    partial = flat.new_empty(splits * (splits > 1), rows, outputs, dtype=torch.float32)
    kernels_of("gemm").gemm_kernel[(*tiles, splits)](
        *(flat, matrix.codes, matrix.scale, zeros, flat if added is None else added.contiguous()),
        *(result, partial, _arrivals(x.device, threading.get_ident()), rows),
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


@cache  # never evicted, since CUDA graphs keep the address
def _arrivals(device: torch.device, thread: int) -> Tensor:
    """Give a count for each tile that is split, which every launch leaves at 0. Each engine's thread has its own."""
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)
