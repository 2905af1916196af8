"""Gated DeltaNet: a layer that keeps one matrix for each head in place of a cache."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.linear import ExactLinear, FusedLinear, Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.layers.weighted import InFloat32, Source
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import Recurrent, Stateful
from dflash_trt.ops.delta.operation import STEPS, DeltaProblem
from dflash_trt.ops.delta.spec import Ancestry, DeltaWeights
from dflash_trt.ops.operation import TunedLayer


class Convolution(InFloat32):
    """The filters over each channel's last few inputs, which in a tree are those of a row's ancestors."""

    def __init__(self, rows: int, sections: list[int]) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.empty(rows, sum(sections)))
        self._sections = sections

    def sections(self, size: int) -> list[int]:
        return self._sections

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        rows, channels = shape
        return Source({name.replace("filters", "weight"): (channels, 1, rows)}, lambda stored: stored[:, 0].T)


class Gates(FusedLinear, ExactLinear):
    """The projection that each head's decay and strength follow from."""


class DeltaNet(Stateful, InFloat32, TunedLayer):
    state: Recurrent

    def __init__(self, settings: StackSettings, state: Recurrent, gates_by_sigmoid: bool = False) -> None:
        super().__init__()
        self.state, self.spec, self.gates_by_sigmoid = state, state.spec, gates_by_sigmoid
        hidden, heads, value_width = settings.hidden_size, state.value_heads, self.spec.channel_parts[2]
        projections = {"in_proj_qkv": self.spec.channels, "in_proj_z": value_width}
        self.in_proj = FusedLinear(hidden, projections, sections=[*self.spec.channel_parts, value_width])
        self.in_proj_gates = Gates(hidden, {"in_proj_a": heads, "in_proj_b": heads})
        self.conv1d = Convolution(state.tail_rows + 1, self.spec.channel_parts)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self.norm = RMSNorm(state.value_size, settings.norm_epsilon)
        self.out_proj = Linear(value_width, hidden)

    @property
    def problem(self) -> DeltaProblem:
        return DeltaProblem(self.spec)

    def forward(self, x: Tensor, step: Step, tensors: Iterator[Tensor]) -> Tensor:
        ancestry = step.shared(Ancestry, lambda: Ancestry(step.depth.contiguous(), step.ancestors))
        weights, state = DeltaWeights(self.conv1d.filters, self.A_log, self.dt_bias), (next(tensors), next(tensors))
        inputs, gate = self.in_proj.parts(x)
        gates, place = self.in_proj_gates(x), step.next_update(sum(self.spec.update_parts))
        outputs, updates = STEPS[self.candidate](self.spec, weights, inputs, gates, state, ancestry, place)
        step.updates.append(updates)
        return self.out_proj(self.norm.gated(outputs, gate, self.gates_by_sigmoid))
