"""A mixture of experts: a router sends each row to a few of many small feed-forward blocks."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.linear import ExactLinear, Linear
from dflash_trt.models.layers.mlp import Gate
from dflash_trt.models.layers.weighted import Source
from dflash_trt.ops.experts import mixing
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.experts.mixing import Addends
from dflash_trt.ops.experts.operation import ExpertsProblem, MixingProblem
from dflash_trt.ops.experts.routed import grouped_gemm
from dflash_trt.ops.experts.sizes import ExpertSizes
from dflash_trt.ops.gate.gate import GateSpec
from dflash_trt.ops.operation import TORCH, TunedLayer


class StackedLinear(Linear):
    """One matrix for each expert, as one weight [experts * outputs, inputs]."""

    experts: int
    is_divided_by_output = False

    def __init__(self, sizes: ExpertSizes, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, sizes.count * outputs, bias)
        self.experts, self.chosen = sizes.count, sizes.chosen

    @property
    def problem(self) -> ExpertsProblem:
        sizes = self.experts, self.chosen, self.out_features // self.experts, self.in_features
        return ExpertsProblem(self.held_as, *sizes, has_input_scale=bool(self.input_scale))

    def routed(self, x: Tensor, choices: Choices) -> Tensor:
        """Multiply x [N, k or 1, inputs] by the matrices of each row's chosen experts. Gives [N, k, outputs]."""
        product = grouped_gemm(x, choices, self.packed or self.weight, self.candidate)
        return product if self.bias is None else product + self.bias.view(self.experts, -1)[choices.chosen]

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        stored = name.removesuffix(".weight").replace(".bias", "_bias")
        return Source({stored: (self.experts, shape[0] // self.experts, *shape[1:])}, self.arranged)

    def arranged(self, stored: Tensor) -> Tensor:
        return stored.flatten(0, 1)

    def sections(self, size: int) -> list[int]:
        """Give the sections of the divided axis, such that every rank has a part of each expert."""
        return [size // self.experts] * self.experts if self.is_divided_by_output else [size]


class StackedGateUp(StackedLinear):
    def arranged(self, stored: Tensor) -> Tensor:
        """Interleave the gate and up rows, which ONNX Runtime needs. A checkpoint has all gate rows first."""
        return stored.unflatten(1, (2, -1)).transpose(1, 2).flatten(0, 2)


class Experts(TunedLayer):
    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        """Make the experts' matrices. If `interleaved`, gate and up rows alternate in the checkpoint already."""
        super().__init__()
        self.sizes, gate_up = sizes, StackedLinear if interleaved else StackedGateUp
        self.gate_up_proj = gate_up(sizes, hidden_size, 2 * sizes.width, biased)
        self.gate_up_proj.is_divided_by_output = True
        self.gated = Gate(GateSpec(sizes.activation, sizes.alpha, sizes.limit))
        self.down_proj = StackedLinear(sizes, sizes.width, hidden_size, biased)

    @property
    def problem(self) -> MixingProblem:
        return MixingProblem(self.sizes.count, self.sizes.chosen, self.gate_up_proj.in_features)

    def choose(self, scores: Tensor) -> tuple[Choices, Tensor]:
        """Choose each row's best experts by scores [N, E], and give their scores [N, k] too."""
        return mixing.choose(scores, self.sizes.chosen, self.candidate != TORCH)

    def forward(self, x: Tensor, choices: Choices, weights: Tensor, are_scores: bool, addends: Addends) -> Tensor:
        """Send x [N, H] to the chosen experts, and mix their results as `mixing.mix` does."""
        if torch.onnx.is_in_onnx_export():
            return addends.added_to(self._onnx_node(x, choices.chosen, mixing.shares_of(weights, are_scores)))
        pairs = self.gate_up_proj.routed(x[:, None], choices)
        results = self.down_proj.routed(self.gated(pairs[..., 0::2], pairs[..., 1::2]), choices)
        return mixing.mix(results, weights, are_scores, addends, self.candidate != TORCH)

    def _onnx_node(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        first, second = self.gate_up_proj, self.down_proj
        inputs = [x, chosen, shares, first.weight, second.weight, first.bias, second.bias]
        attributes = self.sizes.model_dump() | {"hidden_size": first.in_features}
        given = [tensor for tensor in inputs if tensor is not None]
        return torch.onnx.ops.symbolic("dflash::Experts", given, attributes, dtype=x.dtype, shape=x.shape, version=1)


class RoutedMlp(nn.Module):
    shares_add_up = True  # to 1, over the chosen experts. If not, the softmax is over all of them

    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        super().__init__()
        self.gate = ExactLinear(hidden_size, sizes.count, biased)
        self.experts = Experts(hidden_size, sizes, biased, interleaved)

    def forward(self, x: Tensor) -> Tensor:
        return self.added_to(None, x)

    def added_to(self, total: Tensor | None, x: Tensor) -> Tensor:
        """Give `total + self(x)`, which the mixing adds as it goes."""
        rows = x.flatten(0, 1)
        scores = self.gate(rows)
        choices, weights = self.experts.choose(scores if self.shares_add_up else scores.softmax(-1))
        addends = replace(self.shared(x), total=None if total is None else total.flatten(0, 1))
        return self.experts(rows, choices, weights, self.shares_add_up, addends).view_as(x)

    def shared(self, x: Tensor) -> Addends:
        """Give what any expert that all rows of x [B, S, H] take adds to the mix."""
        return Addends()
