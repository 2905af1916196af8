"""Which format each matrix is stored in, and symmetric weight-only quantisation."""

import math
from typing import Any

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.kernels.packed import SMALLEST_SCALE, MatrixFormat, Packed, in_pairs
from dflash_trt.models.layers.linear import Linear

OUTPUTS_AT_ONCE = 2048  # bounds the float32 copies of a large head

_LARGEST = {"int8": 127.0, "fp8": 448.0}


def keeps_its_codes(matrix: Linear, quantize: str | None) -> bool:
    """Whether the checkpoint's codes go into the bundle. Every device runs int4, so that is never recoded."""
    came_as = matrix.came_as
    if came_as is None or not matrix.may_be_quantised:
        return False
    return quantize is None or came_as.kind == "int4" or came_as == _own_format(quantize, matrix.in_features)


def format_of(matrix: Linear, quantize: str | None) -> MatrixFormat | None:
    """In a bundle that was exported with that `--quantize`."""
    if keeps_its_codes(matrix, quantize):
        return matrix.came_as
    return _own_format(quantize, matrix.in_features) if quantize and matrix.may_be_quantised else None


def _own_format(kind: Any, inputs: int) -> MatrixFormat:
    return MatrixFormat(kind=kind, group=math.gcd(inputs, 64) if kind == "int4" else None)


def quantize(weight: Tensor, kind: str, dtype: torch.dtype) -> Packed:
    """A matrix [outputs, inputs], with its scales in `dtype`."""
    inputs = weight.shape[1]
    if kind == "int4" and inputs % 16:
        raise DFlashError(f"int4 needs layer widths that are multiples of 16, and one is {inputs}. Use int8.")
    group = _own_format(kind, inputs).group or inputs
    parts = [_quantize(rows.float().unflatten(1, (-1, group)), kind, dtype) for rows in weight.split(OUTPUTS_AT_ONCE)]
    return Packed.joined(parts, lambda *tensors: torch.cat(tensors))


def _quantize(groups: Tensor, kind: str, dtype: torch.dtype) -> Packed:
    scale = _int4_scale(groups) if kind == "int4" else groups.abs().amax(2, keepdim=True) / _LARGEST[kind]
    scale = scale.clamp(min=SMALLEST_SCALE).to(dtype)
    scaled = (groups / scale).flatten(1)
    if kind == "fp8":
        codes = scaled.clamp_(-448, 448).to(torch.float8_e4m3fn)
    else:
        codes = scaled.round_().clamp_(*((-8, 7) if kind == "int4" else (-127, 127))).to(torch.int8)
    codes = codes.contiguous().view(torch.uint8)
    return Packed(kind, in_pairs(codes) if kind == "int4" else codes, scale[:, :, 0])


def _int4_scale(groups: Tensor) -> Tensor:
    """With 16 levels, clipping the largest weight a little often loses less than covering it."""
    covering = torch.maximum(groups.amax(2, keepdim=True) / 7, groups.amin(2, keepdim=True) / -8).clamp(min=1e-7)
    shares = torch.tensor([1.0, 0.95, 0.9, 0.85])
    errors = [
        (groups / step).round_().clamp_(-8, 7).mul_(step).sub_(groups).square_().sum(2, keepdim=True)
        for step in (covering * share for share in shares)
    ]
    return covering * shares[torch.stack(errors, dim=-1).argmin(-1)]
