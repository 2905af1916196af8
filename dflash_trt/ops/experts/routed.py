"""Products in which each row chooses its own matrices, out of a stack of experts [experts * outputs, inputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.experts import launches
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.gemm.library import Reordered
from dflash_trt.ops.operation import TRITON
from dflash_trt.quant.packed import Packed


def grouped_gemm(x: Tensor, choices: Choices, stack: Tensor | Packed | Reordered, candidate: str) -> Tensor:
    """Multiply x [N, k or 1, inputs] by the matrices of each row's chosen experts, which gives [N, k, outputs]."""
    chosen = choices.chosen
    if isinstance(stack, Reordered):
        order, starts = choices.by_expert
        products = stack.grouped_gemm(x.flatten(0, 1)[order // (chosen.shape[1] // x.shape[1])], starts)
        return torch.empty_like(products).index_copy_(0, order, products).unflatten(0, chosen.shape)
    if candidate == TRITON:
        return launches.gemm(x, *choices.lists, chosen.shape[1], stack)

    x = x.expand(*chosen.shape, -1)
    outputs = len(stack.codes if isinstance(stack, Packed) else stack) // choices.experts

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
    """Whether torch runs only the chosen experts. A CUDA graph cannot wait to learn them, so a GPU runs them all."""
    return not is_gpu(device)
