"""The norm in torch. It is in float32 whatever the model's type, since the squares of activations overflow float16."""

import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import kernels_of


def normed(x: Tensor, weight: Tensor, epsilon: float, fused: bool) -> Tensor:
    if fused:
        return kernels_of("norm").normed(x, weight, epsilon)[0]
    return F.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)


def sum_normed(x: Tensor, added: Tensor, weight: Tensor, epsilon: float, fused: bool) -> tuple[Tensor, Tensor]:
    """Give the norm of x + added, and that sum."""
    if fused:
        return kernels_of("norm").normed(x, weight, epsilon, added=added)
    total = x + added
    return normed(total, weight, epsilon, fused), total


def normed_and_gated(
    x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, fused: bool, by_sigmoid: bool = False
) -> Tensor:
    """Normalise each head of x and gate it, by SiLU unless `by_sigmoid`.

    Both are [B, S, heads * d], and the result has the gate's type.
    """
    heads = x.unflatten(2, (x.shape[2] // len(weight), len(weight)))
    if fused:
        return kernels_of("norm").normed(heads, weight, epsilon, gate=gate, by_sigmoid=by_sigmoid)[0].flatten(2)
    share = gate.float().sigmoid() if by_sigmoid else F.silu(gate.float())
    return (normed(heads, weight, epsilon, fused).flatten(2) * share).to(gate.dtype)
