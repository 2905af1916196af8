"""The gated feed-forward block."""

from torch import Tensor, nn

from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.settings import StackSettings
from dflash_trt.ops.gate.gate import GateSpec, gated
from dflash_trt.ops.gate.operation import GateProblem
from dflash_trt.ops.operation import TORCH, TunedLayer


class Gate(TunedLayer):
    def __init__(self, spec: GateSpec) -> None:
        super().__init__()
        self.spec = spec

    @property
    def problem(self) -> GateProblem:
        return GateProblem(self.spec)

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return gated(self.spec, gate, value, self.candidate != TORCH)


class Mlp(nn.Module):
    def __init__(self, settings: StackSettings, width: int | None = None) -> None:
        super().__init__()
        hidden, inner, bias = settings.hidden_size, width or settings.intermediate_size, settings.mlp_bias
        self.gated = Gate(GateSpec(settings.activation))
        self.gate_up_proj = FusedLinear(hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down_proj = Linear(inner, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gated(*self.gate_up_proj.parts(x)))

    def added_to(self, total: Tensor, x: Tensor) -> Tensor:
        return self.down_proj.added_to(total, self.gated(*self.gate_up_proj.parts(x)))
