"""Products in which each row chooses its own matrices, out of a stack of experts [experts * outputs, inputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.experts import launches
from dflash_trt.ops.operation import TORCH
from dflash_trt.quant.packed import Packed


@torch.library.custom_op("dflash_trt::routed_product", mutates_args=())
def routed_product(
    x: Tensor,
    chosen: Tensor,
    experts: int,
    kind: str,
    codes: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    candidate: str,
) -> Tensor:
    """x [N, k or 1, inputs] times the matrices of the experts chosen [N, k] -> [N, k, outputs].

    The stack is given as the fields of `Packed`. With no scales, `codes` are the weights themselves.
    """
    stack = codes if scale is None else Packed(kind, codes, scale, zero)
    if candidate != TORCH:
        return launches.product(x, chosen, stack, experts)

    x, outputs = x.expand(*chosen.shape, -1), len(codes) // experts

    def matrix(expert: int) -> Tensor:
        rows = slice(expert * outputs, (expert + 1) * outputs)
        return stack.rows(rows).expanded(x.dtype) if isinstance(stack, Packed) else stack[rows]

    result = x.new_zeros(*chosen.shape, outputs)
    if reads_choices(x.device):
        for expert in chosen.unique().tolist():
            result[chosen == expert] = F.linear(x[chosen == expert], matrix(expert))
    else:
        for expert in range(experts):
            result = torch.where(chosen[:, :, None] == expert, F.linear(x, matrix(expert)), result)
    return result


def reads_choices(device: torch.device) -> bool:
    """A CUDA graph cannot wait to learn which experts were chosen. So without the kernel, a GPU runs them all."""
    return device.type == "cpu"


@routed_product.register_fake
def _shape_of_product(x: Tensor, chosen: Tensor, experts: int, kind: str, codes: Tensor, *_: object) -> Tensor:
    return x.new_empty(*chosen.shape, codes.shape[0] // experts)
