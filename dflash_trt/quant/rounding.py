"""Symmetric weight-only quantisation, to the nearest code or with regard to a matrix's inputs."""

import math

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.quant.feedback import ErrorFeedback
from dflash_trt.quant.kinds import INT4, KINDS, Kind
from dflash_trt.quant.packed import SMALLEST_SCALE, MatrixFormat, Packed, in_pairs

WEIGHTS_AT_ONCE = 1 << 22  # bounds the float32 copies, and keeps them in the processor's cache


def rounded_format(kind: str, inputs: int) -> MatrixFormat:
    """Give the format that `quantize` rounds a matrix with that many inputs to."""
    return MatrixFormat(kind=kind, group=math.gcd(inputs, 64) if KINDS[kind].bits == 4 else None)


def quantize(weight: Tensor, kind: str, dtype: torch.dtype, moments: Tensor | None = None) -> Packed:
    """Quantise a matrix [outputs, inputs], with its scales in `dtype`. For int4, its inputs' `moments` may be given."""
    inputs = weight.shape[1]
    if KINDS[kind].bits == 4 and inputs % 16:
        raise DFlashError(f"{kind} needs layer widths that are multiples of 16, and one is {inputs}. Use int8.")
    group = rounded_format(kind, inputs).group or inputs
    feedback = None if moments is None else ErrorFeedback(moments, inputs)
    by_group = (rows.float().unflatten(1, (-1, group)) for rows in weight.split(max(1, WEIGHTS_AT_ONCE // inputs)))
    parts = [_quantize(groups, KINDS[kind], dtype, feedback) for groups in by_group]
    return Packed.joined(parts, lambda *tensors: torch.cat(tensors))


def _quantize(groups: Tensor, kind: Kind, dtype: torch.dtype, feedback: ErrorFeedback | None) -> Packed:
    importance = feedback.importance.view(groups.shape[1:]) if feedback else groups.new_ones(())
    scale = _int4_scale(groups, importance) if kind is INT4 else groups.abs().amax(2, keepdim=True) / kind.largest
    scale = scale.clamp(min=SMALLEST_SCALE).to(dtype)
    scaled = (groups / scale).flatten(1)
    if feedback:
        codes = feedback.codes(groups.flatten(1), scale.float().expand_as(groups).flatten(1))
    elif kind.is_float:
        codes = scaled.clamp_(-kind.largest, kind.largest).to(torch.float8_e4m3fn)
    else:
        codes = scaled.round_().clamp_(-8 if kind is INT4 else -kind.largest, kind.largest).to(torch.int8)
    codes = codes.contiguous().view(torch.uint8)
    return Packed(kind.name, in_pairs(codes) if kind.bits == 4 else codes, scale[:, :, 0])


def _int4_scale(groups: Tensor, importance: Tensor) -> Tensor:
    """Choose each group's scale. With 16 levels, clipping the largest weight a little often beats covering it."""
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    covering = torch.maximum(highest / 7, lowest / -8).clamp(min=SMALLEST_SCALE)
    shares = torch.tensor([1.0, 0.975, 0.95, 0.925, 0.9, 0.875, 0.85, 0.8])
    errors = [
        (groups / step).round_().clamp_(-8, 7).mul_(step).sub_(groups).square_().mul_(importance).sum(2, keepdim=True)
        for step in (covering * share for share in shares)
    ]
    return covering * shares[torch.stack(errors, dim=-1).argmin(-1)]
