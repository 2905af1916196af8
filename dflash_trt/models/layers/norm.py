"""Root-mean-square normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import Source, Weighted


class RMSNorm(Weighted):
    """In float32 whatever the model's type, since the squares of real activations overflow float16."""

    def __init__(self, size: int, epsilon: float, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon, self.offset = epsilon, offset

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon).to(x.dtype)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        """The offset is added once, as the checkpoint is read."""
        return Source({name: shape}, lambda stored: stored.float() + self.offset)

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


class FixedNorm(RMSNorm):
    """A norm that learns nothing. All of its weights are `gain`, and no checkpoint holds them."""

    def __init__(self, size: int, epsilon: float, gain: float = 1.0) -> None:
        super().__init__(size, epsilon)
        self.gain = gain

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        return Source({}, lambda: torch.full(shape, self.gain))
