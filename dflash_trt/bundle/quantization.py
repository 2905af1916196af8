"""Symmetric weight-only quantisation of a matrix [inputs, outputs], as DequantizeLinear undoes it."""

import math

import torch
from torch import Tensor

from dflash_trt.errors import DFlashError

SMALLEST_SCALE = 1e-7  # TensorRT takes only positive ones
_LARGEST = {"int8": 127.0, "fp8": 448.0}


def block_size(kind: str, inputs: int) -> int | None:
    """How many inputs share a scale. None is all of them: one scale for each output."""
    if kind != "int4":
        return None
    if (size := math.gcd(inputs, 64)) < 16:
        raise DFlashError(f"int4 needs layer widths that are multiples of 16, and one is {inputs}. Use int8.")
    return size


def quantize(matrix: Tensor, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes [inputs, outputs] and scales, [outputs] or [blocks, outputs], in `dtype`."""
    size = block_size(kind, len(matrix))
    blocks = matrix.float().unflatten(0, (-1, size or len(matrix)))
    scale = _int4_scale(blocks) if size else blocks.abs().amax(1, keepdim=True) / _LARGEST[kind]
    scale = scale.clamp(min=SMALLEST_SCALE).to(dtype)
    scaled = (blocks / scale).flatten(0, 1)
    if kind == "fp8":
        return scaled.clamp_(-448, 448).to(torch.float8_e4m3fn), scale[0, 0]
    low, high = (-8, 7) if size else (-127, 127)
    return scaled.round_().clamp_(low, high).to(torch.int8), scale[:, 0] if size else scale[0, 0]


def _int4_scale(blocks: Tensor) -> Tensor:
    """With 16 levels, clipping the largest weight a little often loses less than covering it."""
    covering = torch.maximum(blocks.amax(1, keepdim=True) / 7, blocks.amin(1, keepdim=True) / -8).clamp(min=1e-7)
    shares = torch.tensor([1.0, 0.95, 0.9, 0.85])
    errors = [
        (blocks / step).round_().clamp_(-8, 7).mul_(step).sub_(blocks).square_().sum(1, keepdim=True)
        for step in (covering * share for share in shares)
    ]
    return covering * shares[torch.stack(errors, dim=-1).argmin(-1)]


def dequantize(codes: Tensor, scale: Tensor) -> Tensor:
    scale = scale.reshape(-1, 1, codes.shape[1])
    return codes.float().unflatten(0, (len(scale), -1)).mul_(scale).flatten(0, 1)


def rounded(weight: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """A matrix in torch's layout, [outputs, inputs], as it is after being quantised."""
    return torch.cat([dequantize(*quantize(rows.T, kind, dtype)).T for rows in weight.split(2048)])


def packed(codes: Tensor, scale: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Codes and scales in the layout of `kernels/packed.py`, which has the inputs last."""
    by_output = codes.T.contiguous()
    by_output = pack_int4(by_output).view(len(by_output), -1) if kind == "int4" else by_output
    return by_output, scale.reshape(-1, codes.shape[1]).T.contiguous()


def pack_int4(codes: Tensor) -> Tensor:
    """Two codes a byte, the first in the low half, as ONNX stores them."""
    pairs = codes.reshape(-1, 2).view(torch.uint8)
    return (pairs[:, 0] & 15) | (pairs[:, 1] << 4)


def unpack_int4(packed: Tensor) -> Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([(signed << 4) >> 4, signed >> 4], dim=1).flatten()
