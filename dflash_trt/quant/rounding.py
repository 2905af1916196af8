"""Symmetric weight-only quantisation."""

import math

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.quant.kinds import INT4, KINDS, Kind
from dflash_trt.quant.packed import SMALLEST_SCALE, MatrixFormat, Packed, in_pairs

OUTPUTS_AT_ONCE = 2048  # bounds the float32 copies of a large head


def rounded_format(kind: str, inputs: int) -> MatrixFormat:
    """What `quantize` gives for a matrix with that many inputs."""
    return MatrixFormat(kind=kind, group=math.gcd(inputs, 64) if KINDS[kind].bits == 4 else None)


def keeps_its_codes(came_as: MatrixFormat, quantize: str | None, inputs: int) -> bool:
    """Whether a checkpoint's codes go into the bundle. Every device runs int4, so that is never recoded."""
    return quantize is None or came_as.kind == INT4.name or came_as == rounded_format(quantize, inputs)


def quantize(weight: Tensor, kind: str, dtype: torch.dtype) -> Packed:
    """A matrix [outputs, inputs], with its scales in `dtype`."""
    inputs = weight.shape[1]
    if KINDS[kind].bits == 4 and inputs % 16:
        raise DFlashError(f"{kind} needs layer widths that are multiples of 16, and one is {inputs}. Use int8.")
    group = rounded_format(kind, inputs).group or inputs
    parts = [
        _quantize(rows.float().unflatten(1, (-1, group)), KINDS[kind], dtype) for rows in weight.split(OUTPUTS_AT_ONCE)
    ]
    return Packed.joined(parts, lambda *tensors: torch.cat(tensors))


def _quantize(groups: Tensor, kind: Kind, dtype: torch.dtype) -> Packed:
    scale = _int4_scale(groups) if kind is INT4 else groups.abs().amax(2, keepdim=True) / kind.largest
    scale = scale.clamp(min=SMALLEST_SCALE).to(dtype)
    scaled = (groups / scale).flatten(1)
    if kind.is_float:
        codes = scaled.clamp_(-kind.largest, kind.largest).to(torch.float8_e4m3fn)
    else:
        codes = scaled.round_().clamp_(-8 if kind is INT4 else -kind.largest, kind.largest).to(torch.int8)
    codes = codes.contiguous().view(torch.uint8)
    return Packed(kind.name, in_pairs(codes) if kind.bits == 4 else codes, scale[:, :, 0])


def _int4_scale(groups: Tensor) -> Tensor:
    """With 16 levels, clipping the largest weight a little often loses less than covering it."""
    covering = torch.maximum(groups.amax(2, keepdim=True) / 7, groups.amin(2, keepdim=True) / -8).clamp(min=1e-7)
    shares = torch.tensor([1.0, 0.95, 0.9, 0.85])
    errors = [
        (groups / step).round_().clamp_(-8, 7).mul_(step).sub_(groups).square_().sum(2, keepdim=True)
        for step in (covering * share for share in shares)
    ]
    return covering * shares[torch.stack(errors, dim=-1).argmin(-1)]
