"""Products with a packed matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.operation import TORCH, TRITON
from dflash_trt.ops.product import launches
from dflash_trt.ops.product.library import HUMMING_INT8, Reordered
from dflash_trt.quant.packed import Packed


def held_for(candidate: str, matrix: Packed, experts: int | None = None) -> Packed | Reordered:
    """The matrix in the form that the candidate reads."""
    return matrix if candidate in (TORCH, TRITON) else Reordered(matrix, experts, candidate == HUMMING_INT8)


def packed_product(x: Tensor, matrix: Packed | Reordered, candidate: str) -> Tensor:
    """x [..., inputs] -> [..., outputs]."""
    if isinstance(matrix, Reordered):
        return matrix.product(x)
    if candidate == TRITON:
        return launches.product(x, matrix)
    return torch.cat([F.linear(x, part.expanded(x.dtype)) for part in matrix.split()], dim=-1)
