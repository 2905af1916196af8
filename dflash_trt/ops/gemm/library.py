"""Products by `humming-kernels`, which keeps the codes in an order of its own, and can round the activations too."""

from typing import Any

import torch
from torch import Tensor

from dflash_trt.base.device import find_gpu
from dflash_trt.quant.kinds import FP4, FP8, KINDS
from dflash_trt.quant.packed import MatrixFormat, Packed

HUMMING = "humming-kernels"
HUMMING_INT8, HUMMING_FP8, HUMMING_FP4 = (f"{HUMMING} with {kind} activations" for kind in ("int8", "fp8", "fp4"))
# The error in a row of results, relative to its size, that rounding the activations may cause.
ROUNDING_ERRORS = {HUMMING_INT8: 0.04, HUMMING_FP8: 0.06, HUMMING_FP4: 0.2}
NVFP4_GROUP = 16
_TYPE_NAMES = {"int4": "uint4", "int8": "uint8", "fp4": "float4e2m1", "fp8": "float8e4m3"}


def candidates(format: MatrixFormat, quantize_activations: bool) -> dict[str, str]:
    """Give the library, and on request the precision that such weights are made for, if this card computes in it."""
    kind, gpu = KINDS[format.kind], find_gpu()
    has_tensor_cores = gpu is not None and gpu.sm >= kind.first_sm
    suits = {
        HUMMING_INT8: not kind.is_float,
        HUMMING_FP8: kind is FP8 and has_tensor_cores and format.group != NVFP4_GROUP,
        HUMMING_FP4: kind is FP4 and has_tensor_cores and format.group == NVFP4_GROUP,
    }
    return dict.fromkeys([HUMMING, *(name for name in suits if quantize_activations and suits[name])], "humming")


def fitting_input_scale(format: MatrixFormat, largest: float) -> float:
    """Give the scale that a checkpoint would state for inputs of up to that size."""
    return largest / FP8.largest / (FP4.largest if format.kind == FP4.name else 1)


def library_tensors(matrix: Packed) -> dict[str, Tensor]:
    """Give a matrix's tensors as the library loads them, with integers unsigned around the middle of their range."""
    kind = KINDS[matrix.kind]
    codes = matrix.codes if kind.is_float else matrix.codes ^ kind.top_bits
    tensors = {"weight": codes.view(torch.int32), "weight_scale": matrix.scale}
    return tensors if matrix.zero is None else tensors | {"zero_point": matrix.zero + (1 << kind.bits - 1)}


def nvfp4_scales(scale: Tensor) -> tuple[Tensor, Tensor]:
    """Take scales [outputs, groups] apart into the FP8 values that they were made from, and a factor for each output.

    An output's largest FP8 value has one of eight mantissas, and only the right one makes the others FP8 values too.
    """
    scale = scale.float()
    largest = scale.amax(1, keepdim=True)
    factor, least_error = largest, torch.full_like(largest, torch.inf)
    for top in (240, 256, 288, 320, 352, 384, 416, 448):
        tried = largest / top
        error = ((scale / tried).to(torch.float8_e4m3fn).float() * tried - scale).square().sum(1, keepdim=True)
        factor, least_error = torch.where(error < least_error, tried, factor), torch.minimum(error, least_error)
    return (scale / factor).to(torch.float8_e4m3fn), factor[:, 0]


def _input_config(candidate: str, group: int, is_static: bool) -> dict[str, Any] | None:
    if candidate == HUMMING_FP4:
        mode = "static_tensor_dynamic_group" if is_static else "dynamic_group_token"
        return {"dtype": _TYPE_NAMES["fp4"], "group_size": group, "quant_mode": mode}
    if candidate == HUMMING_FP8:  # checkpoints with blocks of weights are made for the same groups of inputs
        mode = "static_tensor" if is_static else "dynamic_group" if group else "dynamic_token"
        return {"dtype": _TYPE_NAMES["fp8"], "group_size": 0 if is_static else group, "quant_mode": mode}
    return {"dtype": "int8"} if candidate == HUMMING_INT8 else None


class Reordered:
    """A matrix, or a stack of experts, in place of its `Packed`."""

    def __init__(self, candidate: str, matrix: Packed, experts: int | None, input_scale: float | None) -> None:
        """Hand the matrix to the library. Without the checkpoint's `input_scale`, it finds the inputs' as they come."""
        from humming.layer import HummingLayer

        (outputs, groups), has_zeros, dtype = matrix.scale.shape, matrix.zero is not None, matrix.scale.dtype
        group, tensors = matrix.inputs // groups if groups > 1 else 0, library_tensors(matrix)
        weights = {"dtype": _TYPE_NAMES[matrix.kind], "group_size": group}
        weights |= {"has_zero_point": has_zeros, "is_fp_zero_point": has_zeros}
        if candidate == HUMMING_FP4:  # these tensor cores apply the groups' scales themselves
            weights |= {"scale_dtype": _TYPE_NAMES["fp8"], "scale_2_type": "channel"}
            tensors["weight_scale"], factor = nvfp4_scales(matrix.scale)
            tensors["weight_scale_2"] = factor.to(dtype)
        if experts:
            tensors = {name: tensor.unflatten(0, (experts, -1)) for name, tensor in tensors.items()}
        if input_scale and candidate in (HUMMING_FP8, HUMMING_FP4):
            tensors["input_scale" if candidate == HUMMING_FP8 else "input_scale_2"] = torch.tensor([input_scale])
        with matrix.codes.device:
            self._layer = HummingLayer(
                shape_n=outputs // (experts or 1),
                shape_k=matrix.inputs,
                weight_config=weights,
                input_config=_input_config(candidate, group, is_static=bool(input_scale)),
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                torch_dtype=dtype,
            )
        self._layer.load_from_tensors(tensors)
        self._layer.transform()

    def gemm(self, x: Tensor) -> Tensor:
        return self._layer(x.reshape(-1, x.shape[-1]).contiguous()).unflatten(0, x.shape[:-1])

    def grouped_gemm(self, x: Tensor, starts: Tensor) -> Tensor:
        """Multiply x [pairs, inputs], sorted by expert. starts [experts + 1] says where each expert's rows begin."""
        return self._layer(x, expert_layout=starts, compute_config={"gemm_type": "grouped_contiguous"})
