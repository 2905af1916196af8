"""Products in which each row chooses its own matrices, out of a stack of experts [experts * outputs, inputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.experts import launches
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.operation import TRITON
from dflash_trt.ops.product.library import Reordered
from dflash_trt.quant.packed import Packed


def routed_product(x: Tensor, choices: Choices, stack: Tensor | Packed | Reordered, candidate: str) -> Tensor:
    """x [N, k or 1, inputs] times the matrices of the experts that each row has chosen -> [N, k, outputs]."""
    chosen = choices.chosen
    if isinstance(stack, Reordered):
        order, starts = choices.by_expert
        products = stack.grouped_product(x.flatten(0, 1)[order // (chosen.shape[1] // x.shape[1])], starts)
        return torch.empty_like(products).index_copy_(0, order, products).unflatten(0, chosen.shape)
    if candidate == TRITON:
        return launches.product(x, *choices.lists, chosen.shape[1], stack)

    x, outputs = (
        x.expand(*chosen.shape, -1),
        len(stack.codes if isinstance(stack, Packed) else stack) // choices.experts,
    )

    def matrix(expert: int) -> Tensor:
        rows = slice(expert * outputs, (expert + 1) * outputs)
        return stack.rows(rows).expanded(x.dtype) if isinstance(stack, Packed) else stack[rows]

    result = x.new_zeros(*chosen.shape, outputs)
    if reads_choices(x.device):
        for expert in chosen.unique().tolist():
            result[chosen == expert] = F.linear(x[chosen == expert], matrix(expert))
    else:
        for expert in range(choices.experts):
            result = torch.where(chosen[:, :, None] == expert, F.linear(x, matrix(expert)), result)
    return result


def reads_choices(device: torch.device) -> bool:
    """A CUDA graph cannot wait to learn which experts were chosen. So without the kernel, a GPU runs them all."""
    return device.type == "cpu"
