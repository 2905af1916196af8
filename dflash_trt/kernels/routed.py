"""Products in which each row chooses its own matrix, out of a stack of experts.

The stack is [experts * outputs, inputs]. If it has scales, both are in the layout of `packed.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.kernels.packed import expand


@torch.library.custom_op("dflash_trt::routed_product", mutates_args=())
def routed_product(
    x: Tensor, chosen: Tensor, stack: Tensor, scale: Tensor | None, experts: int, use_kernel: bool
) -> Tensor:
    """x [N, inputs], each row times the matrix of expert chosen [N] -> [N, outputs]."""
    if use_kernel:
        from dflash_trt.kernels.routed_triton import product

        return product(x, chosen, stack, scale, experts)
    outputs = len(stack) // experts

    def matrix(expert: int) -> Tensor:
        rows = slice(expert * outputs, (expert + 1) * outputs)
        return stack[rows] if scale is None else expand(stack[rows], scale[rows])

    result = x.new_zeros(len(x), outputs)
    if reads_choices(x.device):
        for expert in chosen.unique().tolist():
            result[chosen == expert] = F.linear(x[chosen == expert], matrix(expert))
    else:
        for expert in range(experts):
            result = torch.where(chosen[:, None] == expert, F.linear(x, matrix(expert)), result)
    return result


def reads_choices(device: torch.device) -> bool:
    """A CUDA graph cannot wait to learn which experts were chosen. So without the kernel, a GPU runs them all."""
    return device.type == "cpu"


@routed_product.register_fake
def _shape_of_product(
    x: Tensor, chosen: Tensor, stack: Tensor, scale: Tensor | None, experts: int, use_kernel: bool
) -> Tensor:
    return x.new_empty(x.shape[0], stack.shape[0] // experts)
