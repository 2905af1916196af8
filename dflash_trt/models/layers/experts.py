"""A mixture of experts: a router sends each row to a few of many small feed-forward blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_trt.kernels.routed import routed_product
from dflash_trt.models.layers.linear import ExactLinear, Linear
from dflash_trt.models.layers.weighted import Source
from dflash_trt.models.settings import ExpertSizes


class StackedLinear(Linear):
    """One matrix for each expert, as one weight [experts * outputs, inputs]."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__(inputs, experts * outputs)
        self.experts = experts

    def routed(self, x: Tensor, chosen: Tensor) -> Tensor:
        """x [N, inputs] and chosen [N] -> [N, outputs]."""
        stack, scale = (self.codes, self.scale) if self.is_packed else (self.weight, None)
        return routed_product(x, chosen, stack, scale, self.experts, self.use_kernel)

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        rows, inputs = shape
        return Source({name.removesuffix(".weight"): (self.experts, rows // self.experts, inputs)}, self.arranged)

    def arranged(self, stored: Tensor) -> Tensor:
        return stored.flatten(0, 1)


class StackedGateUp(StackedLinear):
    def arranged(self, stored: Tensor) -> Tensor:
        """A checkpoint has all gate rows first. Here gate and up rows alternate, which ONNX Runtime needs."""
        return stored.unflatten(1, (2, -1)).transpose(1, 2).flatten(0, 2)


class Experts(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.gate_up_proj = StackedGateUp(sizes.count, hidden_size, 2 * sizes.width)
        self.down_proj = StackedLinear(sizes.count, sizes.width, hidden_size)

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        """x [N, H] goes to the experts with the best scores [N, E], whose results are mixed by a softmax."""
        if torch.onnx.is_in_onnx_export():
            inputs = [x, scores, self.gate_up_proj.weight, self.down_proj.weight]
            sizes = self.sizes.model_dump()
            return torch.onnx.ops.symbolic("dflash::Experts", inputs, sizes, dtype=x.dtype, shape=x.shape, version=1)
        best, chosen = scores.topk(self.sizes.chosen)
        pairs = self.gate_up_proj.routed(x.repeat_interleave(self.sizes.chosen, dim=0), chosen.flatten())
        results = self.down_proj.routed(F.silu(pairs[:, 0::2]) * pairs[:, 1::2], chosen.flatten())
        return (results.unflatten(0, (-1, self.sizes.chosen)) * best.softmax(-1)[:, :, None]).sum(1).to(x.dtype)


class RoutedMlp(nn.Module):
    def __init__(self, hidden_size: int, sizes: ExpertSizes) -> None:
        super().__init__()
        self.gate = ExactLinear(hidden_size, sizes.count)
        self.experts = Experts(hidden_size, sizes)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return self.experts(rows, self.gate(rows)).view_as(x)
