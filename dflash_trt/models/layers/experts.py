"""A mixture of experts: a router sends each row to a few of many small feed-forward blocks."""

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.linear import ExactLinear, Linear
from dflash_trt.models.layers.mlp import activated
from dflash_trt.models.layers.weighted import Source
from dflash_trt.ops.experts.launches import UNPACKED
from dflash_trt.ops.experts.operation import ExpertsTrial
from dflash_trt.ops.experts.routed import routed_product
from dflash_trt.ops.experts.sizes import ExpertSizes


class StackedLinear(Linear):
    """One matrix for each expert, as one weight [experts * outputs, inputs]."""

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, experts * outputs, bias)
        self.experts = experts

    @property
    def trial(self) -> ExpertsTrial:
        return ExpertsTrial(self.held_as, self.experts, self.out_features // self.experts, self.in_features)

    def routed(self, x: Tensor, chosen: Tensor) -> Tensor:
        """x [N, k or 1, inputs] and chosen [N, k] -> [N, k, outputs]."""
        packed = self.packed
        stack = (
            (packed.kind, packed.codes, packed.scale, packed.zero) if packed else (UNPACKED, self.weight, None, None)
        )
        product = routed_product(x, chosen, self.experts, *stack, self.candidate)
        return product if self.bias is None else product + self.bias.view(self.experts, -1)[chosen]

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        stored = name.removesuffix(".weight").replace(".bias", "_bias")
        return Source({stored: (self.experts, shape[0] // self.experts, *shape[1:])}, self.arranged)

    def arranged(self, stored: Tensor) -> Tensor:
        return stored.flatten(0, 1)


class StackedGateUp(StackedLinear):
    def arranged(self, stored: Tensor) -> Tensor:
        """A checkpoint has all gate rows first. Here gate and up rows alternate, which ONNX Runtime needs."""
        return stored.unflatten(1, (2, -1)).transpose(1, 2).flatten(0, 2)


class Experts(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        """If `interleaved`, gate and up rows alternate in the checkpoint already."""
        super().__init__()
        self.sizes, gate_up = sizes, StackedLinear if interleaved else StackedGateUp
        self.gate_up_proj = gate_up(sizes.count, hidden_size, 2 * sizes.width, biased)
        self.down_proj = StackedLinear(sizes.count, sizes.width, hidden_size, biased)

    def forward(self, x: Tensor, scores: Tensor, gains: Tensor | None = None) -> Tensor:
        """x [N, H] goes to the experts with the best scores [N, E], whose results are mixed by a softmax.

        With gains [E], each expert's result is multiplied by its own.
        """
        if torch.onnx.is_in_onnx_export():
            return self._onnx_node(x, scores, gains)
        best, chosen = scores.topk(self.sizes.chosen)
        shares = best.softmax(-1) if gains is None else best.softmax(-1) * gains[chosen]
        pairs = self.gate_up_proj.routed(x[:, None], chosen)
        results = self.down_proj.routed(self._gated(pairs[..., 0::2], pairs[..., 1::2]), chosen)
        return (results * shares[:, :, None]).sum(1).to(x.dtype)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        sizes = self.sizes
        if sizes.activation != "clamped":
            return activated(gate, sizes.activation) * up
        gate = gate.clamp(max=sizes.limit)
        return gate * (sizes.alpha * gate).sigmoid() * (up.clamp(-sizes.limit, sizes.limit) + 1)

    def _onnx_node(self, x: Tensor, scores: Tensor, gains: Tensor | None) -> Tensor:
        first, second = self.gate_up_proj, self.down_proj
        inputs = [x, scores, first.weight, second.weight, first.bias, second.bias, gains]
        attributes = self.sizes.model_dump() | {"biased": int(first.bias is not None)}
        given = [tensor for tensor in inputs if tensor is not None]
        return torch.onnx.ops.symbolic("dflash::Experts", given, attributes, dtype=x.dtype, shape=x.shape, version=1)


class RoutedMlp(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes, biased: bool = False, interleaved: bool = False) -> None:
        super().__init__()
        self.gate = ExactLinear(hidden_size, sizes.count, biased)
        self.experts = Experts(hidden_size, sizes, biased, interleaved)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return self.experts(rows, self.gate(rows)).view_as(x)
