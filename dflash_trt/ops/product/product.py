"""Products with a packed matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import kernels_of
from dflash_trt.ops.operation import TORCH
from dflash_trt.quant.packed import Packed


@torch.library.custom_op("dflash_trt::packed_product", mutates_args=())
def packed_product(x: Tensor, kind: str, codes: Tensor, scale: Tensor, zero: Tensor | None, candidate: str) -> Tensor:
    """x [..., inputs] -> [..., outputs]. It is one operation, so that torch.compile leaves it whole."""
    matrix = Packed(kind, codes, scale, zero)
    if candidate != TORCH:
        return kernels_of("product").product(x, matrix)
    return torch.cat([F.linear(x, part.expanded(x.dtype)) for part in matrix.split()], dim=-1)


@packed_product.register_fake
def _shape_of_product(
    x: Tensor, kind: str, codes: Tensor, scale: Tensor, zero: Tensor | None, candidate: str
) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])
