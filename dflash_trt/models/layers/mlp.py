"""The gated feed-forward block."""

import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.settings import StackSettings


def activated(gate: Tensor, activation: str) -> Tensor:
    return F.gelu(gate, approximate="tanh") if activation == "gelu" else F.silu(gate)


class Mlp(nn.Module):
    def __init__(self, settings: StackSettings, width: int | None = None) -> None:
        super().__init__()
        hidden, inner, bias = settings.hidden_size, width or settings.intermediate_size, settings.mlp_bias
        self.activation = settings.activation
        self.gate_up_proj = FusedLinear(hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down_proj = Linear(inner, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj.parts(x)
        return self.down_proj(activated(gate, self.activation) * up)
