"""A mixture of experts: a router sends each row to a few of many small feed-forward blocks."""

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.linear import ExactLinear, Linear
from dflash_trt.models.layers.mlp import Gate
from dflash_trt.models.layers.weighted import Source
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.experts.operation import ExpertsTrial
from dflash_trt.ops.experts.routed import routed_product
from dflash_trt.ops.experts.sizes import ExpertSizes
from dflash_trt.ops.gate.gate import GateSpec


class StackedLinear(Linear):
    """One matrix for each expert, as one weight [experts * outputs, inputs]."""

    experts: int
    is_divided_by_output = False

    def __init__(self, sizes: ExpertSizes, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, sizes.count * outputs, bias)
        self.experts, self.chosen = sizes.count, sizes.chosen

    @property
    def trial(self) -> ExpertsTrial:
        return ExpertsTrial(
            self.held_as, self.experts, self.chosen, self.out_features // self.experts, self.in_features
        )

    def routed(self, x: Tensor, choices: Choices) -> Tensor:
        """x [N, k or 1, inputs] -> [N, k, outputs]."""
        product = routed_product(x, choices, self.packed or self.weight, self.candidate)
        return product if self.bias is None else product + self.bias.view(self.experts, -1)[choices.chosen]

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        stored = name.removesuffix(".weight").replace(".bias", "_bias")
        return Source({stored: (self.experts, shape[0] // self.experts, *shape[1:])}, self.arranged)

    def arranged(self, stored: Tensor) -> Tensor:
        return stored.flatten(0, 1)

    def sections(self, size: int) -> list[int]:
        """Every rank has a part of each expert."""
        return [size // self.experts] * self.experts if self.is_divided_by_output else [size]


class StackedGateUp(StackedLinear):
    def arranged(self, stored: Tensor) -> Tensor:
        """A checkpoint has all gate rows first. Here gate and up rows alternate, which ONNX Runtime needs."""
        return stored.unflatten(1, (2, -1)).transpose(1, 2).flatten(0, 2)


class Experts(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        """If `interleaved`, gate and up rows alternate in the checkpoint already."""
        super().__init__()
        self.sizes, gate_up = sizes, StackedLinear if interleaved else StackedGateUp
        self.gate_up_proj = gate_up(sizes, hidden_size, 2 * sizes.width, biased)
        self.gate_up_proj.is_divided_by_output = True
        self.gated = Gate(GateSpec(sizes.activation, sizes.alpha, sizes.limit))
        self.down_proj = StackedLinear(sizes, sizes.width, hidden_size, biased)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x [N, H] goes to the experts chosen [N, k], whose results are mixed by float32 shares [N, k]."""
        if torch.onnx.is_in_onnx_export():
            return self._onnx_node(x, chosen, shares)
        choices = Choices(chosen, self.sizes.count)
        pairs = self.gate_up_proj.routed(x[:, None], choices)
        results = self.down_proj.routed(self.gated(pairs[..., 0::2], pairs[..., 1::2]), choices)
        return (results * shares[:, :, None]).sum(1).to(x.dtype)

    def _onnx_node(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        first, second = self.gate_up_proj, self.down_proj
        inputs = [x, chosen, shares, first.weight, second.weight, first.bias, second.bias]
        attributes = self.sizes.model_dump() | {"hidden_size": first.in_features}
        given = [tensor for tensor in inputs if tensor is not None]
        return torch.onnx.ops.symbolic("dflash::Experts", given, attributes, dtype=x.dtype, shape=x.shape, version=1)


class RoutedMlp(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        super().__init__()
        self.gate = ExactLinear(hidden_size, sizes.count, biased)
        self.experts = Experts(hidden_size, sizes, biased, interleaved)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return self.experts(rows, *self.route(self.gate(rows))).view_as(x)

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """scores [N, E] -> the experts chosen and their shares, each [N, k]."""
        best, chosen = scores.topk(self.experts.sizes.chosen)
        return chosen, best.softmax(-1)
