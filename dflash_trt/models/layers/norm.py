"""Root-mean-square normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import Weighted


class RMSNorm(Weighted):
    """In float32 whatever the model's type, since the squares of real activations overflow float16."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon).to(x.dtype)

    def weight_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32
