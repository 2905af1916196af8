"""Products by `humming-kernels`, which keeps the codes in an order of its own."""

import torch
from torch import Tensor

from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed

HUMMING, HUMMING_INT8 = "humming-kernels", "humming-kernels with int8 activations"
_TYPE_NAMES = {"int4": "uint4", "int8": "uint8", "fp4": "float4e2m1", "fp8": "float8e4m3"}


def candidates(may_round: bool) -> dict[str, str]:
    return dict.fromkeys((HUMMING, HUMMING_INT8) if may_round else (HUMMING,), "humming")


def library_tensors(matrix: Packed) -> dict[str, Tensor]:
    """As it loads them. Its integers are unsigned, around the middle of their range."""
    kind = KINDS[matrix.kind]
    is_integer = _TYPE_NAMES[kind.name].startswith("uint")
    codes = matrix.codes ^ kind.top_bits if is_integer else matrix.codes
    tensors = {"weight": codes.view(torch.int32), "weight_scale": matrix.scale}
    return tensors if matrix.zero is None else tensors | {"zero_point": matrix.zero + (1 << kind.bits - 1)}


class Reordered:
    """A matrix, or a stack of experts, in place of its `Packed`."""

    def __init__(self, matrix: Packed, experts: int | None, rounds_activations: bool) -> None:
        from humming.layer import HummingLayer

        (outputs, groups), has_zeros = matrix.scale.shape, matrix.zero is not None
        stored = {"dtype": _TYPE_NAMES[matrix.kind], "group_size": matrix.inputs // groups if groups > 1 else 0}
        with matrix.codes.device:
            self._layer = HummingLayer(
                shape_n=outputs // (experts or 1),
                shape_k=matrix.inputs,
                weight_config=stored | {"has_zero_point": has_zeros, "is_fp_zero_point": has_zeros},
                input_config={"dtype": "int8"} if rounds_activations else None,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                torch_dtype=matrix.scale.dtype,
            )
        tensors = library_tensors(matrix)
        if experts:
            tensors = {name: tensor.unflatten(0, (experts, -1)) for name, tensor in tensors.items()}
        self._layer.load_from_tensors(tensors)
        self._layer.transform()

    def product(self, x: Tensor) -> Tensor:
        return self._layer(x.reshape(-1, x.shape[-1]).contiguous()).unflatten(0, x.shape[:-1])

    def grouped_product(self, x: Tensor, starts: Tensor) -> Tensor:
        """x [pairs, inputs] is sorted by expert. starts [experts + 1] says where each expert's rows begin."""
        return self._layer(x, expert_layout=starts, compute_config={"gemm_type": "grouped_contiguous"})
