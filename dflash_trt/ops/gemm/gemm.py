"""Products with a packed matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.gemm import launches
from dflash_trt.ops.gemm.library import Reordered
from dflash_trt.ops.operation import TORCH, TRITON
from dflash_trt.quant.packed import Packed


def held_for(
    candidate: str, matrix: Packed, experts: int | None = None, input_scale: float | None = None
) -> Packed | Reordered:
    """Give the matrix in the form that the candidate reads."""
    return matrix if candidate in (TORCH, TRITON) else Reordered(candidate, matrix, experts, input_scale)


def quantized_gemm(x: Tensor, matrix: Packed | Reordered, candidate: str) -> Tensor:
    """Multiply x [..., inputs] by a quantised matrix, which gives [..., outputs]."""
    if isinstance(matrix, Reordered):
        return matrix.gemm(x)
    if candidate == TRITON:
        return launches.gemm(x, matrix)
    return torch.cat([F.linear(x, part.expanded(x.dtype)) for part in matrix.split()], dim=-1)
