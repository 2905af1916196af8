"""The norm in torch. It is in float32 whatever the model's type, since the squares of activations overflow float16."""

import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import kernels_of


def normed(x: Tensor, weight: Tensor, epsilon: float, fused: bool) -> Tensor:
    if fused:
        return kernels_of("norm").normed(x, weight, epsilon)[0]
    return F.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)


def sum_normed(x: Tensor, added: Tensor, weight: Tensor, epsilon: float, fused: bool) -> tuple[Tensor, Tensor]:
    """The norm of their sum, and that sum."""
    if fused:
        return kernels_of("norm").normed(x, weight, epsilon, added=added)
    total = x + added
    return normed(total, weight, epsilon, fused), total


def normed_and_gated(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, fused: bool) -> Tensor:
    """Both are [B, S, heads * d]. Each head of x is normed, and the result has the gate's type."""
    heads = x.unflatten(2, (x.shape[2] // len(weight), len(weight)))
    if fused:
        return kernels_of("norm").normed(heads, weight, epsilon, gate=gate)[0].flatten(2)
    return (normed(heads, weight, epsilon, fused).flatten(2) * F.silu(gate.float())).to(gate.dtype)
