"""Products with a matrix that stays quantised in memory.

Its codes are [outputs, inputs] in int8 or float8, or [outputs, inputs / 2] in uint8 with two int4 values
in each, the first in the low half. Its scales are [outputs, groups], one for each group of adjacent inputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_WEIGHTS_AT_ONCE = 1 << 24  # bounds what is expanded at any moment


def expand(codes: Tensor, scale: Tensor) -> Tensor:
    """[outputs, inputs], in the scales' type."""
    if codes.dtype == torch.uint8:
        signed = codes.view(torch.int8)
        codes = torch.stack([(signed << 4) >> 4, signed >> 4], dim=-1).flatten(1)
    return (codes.to(scale.dtype).unflatten(1, (scale.shape[1], -1)) * scale[:, :, None]).flatten(1)


@torch.library.custom_op("dflash_trt::packed_product", mutates_args=())
def packed_product(x: Tensor, codes: Tensor, scale: Tensor, use_kernel: bool) -> Tensor:
    """x [..., inputs] -> [..., outputs]. It is one operation, so that torch.compile leaves it whole."""
    if use_kernel:
        from dflash_trt.kernels.packed_triton import product

        return product(x, codes, scale)
    outputs = max(1, _WEIGHTS_AT_ONCE // x.shape[-1])
    parts = zip(codes.split(outputs), scale.split(outputs), strict=True)
    return torch.cat([F.linear(x, expand(*part)) for part in parts], dim=-1)


@packed_product.register_fake
def _shape_of_product(x: Tensor, codes: Tensor, scale: Tensor, use_kernel: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])
