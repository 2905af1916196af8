"""Root-mean-square normalisation."""

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import InFloat32, Source
from dflash_trt.ops.norm import norm
from dflash_trt.ops.norm.operation import NormProblem
from dflash_trt.ops.operation import TORCH, TunedLayer


class RMSNorm(InFloat32, TunedLayer):
    def __init__(self, size: int, epsilon: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon, self.offset = epsilon, offset

    @property
    def problem(self) -> NormProblem:
        return NormProblem(len(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return norm.normed(x, self.weight, self.epsilon, self.candidate != TORCH)

    def of_sum(self, x: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        """Give the norm of `x + added`, and that sum."""
        return norm.sum_normed(x, added, self.weight, self.epsilon, self.candidate != TORCH)

    def gated(self, heads: Tensor, gate: Tensor, by_sigmoid: bool) -> Tensor:
        return norm.normed_and_gated(heads, gate, self.weight, self.epsilon, self.candidate != TORCH, by_sigmoid)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        """Take the weight from the checkpoint, and add the offset once, as it is read."""
        return Source({name: shape}, lambda stored: stored.float() + self.offset)


class FixedNorm(RMSNorm):
    """A norm that learns nothing. All of its weights are `gain`, and no checkpoint holds them."""

    def __init__(self, size: int, epsilon: float, gain: float = 1.0) -> None:
        super().__init__(size, epsilon)
        self.gain = gain

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({}, lambda: torch.full(shape, self.gain))
