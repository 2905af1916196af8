"""Matrices: single, fused, and the output head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from dflash_trt.models.layers.weighted import InFloat32, Source, Weighted
from dflash_trt.ops.gemm import launches
from dflash_trt.ops.gemm.gemm import held_for, quantized_gemm
from dflash_trt.ops.gemm.library import Reordered
from dflash_trt.ops.gemm.operation import GemmProblem
from dflash_trt.ops.operation import TRITON, Problem, TunedLayer
from dflash_trt.quant import rounding
from dflash_trt.quant.kinds import INT4, INT8
from dflash_trt.quant.packed import MatrixFormat, Packed


class Linear(nn.Linear, Weighted, TunedLayer):
    may_be_quantised = True
    came_as: MatrixFormat | None = None  # how the checkpoint holds it, if that is quantised
    input_scale: float | None = None  # that the checkpoint states for rounding the inputs
    rounded_to: str | None = None  # without `--quantize`, unless it came quantised
    held_as: MatrixFormat | None = None  # how a backend is to keep it, if that is packed
    packed: Packed | Reordered | None = None
    experts: int | None = None  # if it is a stack of their matrices

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    @property
    def problem(self) -> Problem | None:
        if self.held_as is None:
            return None
        return GemmProblem(self.held_as, self.out_features, self.in_features, bool(self.input_scale))

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return super().forward(x)
        product = quantized_gemm(x, self.packed, self.candidate)
        return product if self.bias is None else product + self.bias

    def added_to(self, total: Tensor, x: Tensor) -> Tensor:
        """Give `total + self(x)`, in one launch if our kernel does the GEMM."""
        if isinstance(self.packed, Packed) and self.candidate == TRITON and self.bias is None:
            return launches.gemm(x, self.packed, total)
        return total + self(x)

    def keeps_its_codes(self, quantize: str | None) -> bool:
        """Whether the checkpoint's codes go into a bundle that is exported with that `--quantize`."""
        if self.came_as is None or not self.may_be_quantised:
            return False
        if quantize is None or self.came_as.kind == INT4.name:  # every device runs int4, so that is never recoded
            return True
        return self.came_as == rounding.rounded_format(quantize, self.in_features)

    def format(self, quantize: str | None) -> MatrixFormat | None:
        """Give the matrix's quantised format, if any, in a bundle that is exported with that `--quantize`."""
        if self.keeps_its_codes(quantize):
            return self.came_as
        kind = quantize or self.rounded_to
        return rounding.rounded_format(kind, self.in_features) if kind and self.may_be_quantised else None

    def pack(self, matrix: Packed) -> None:
        """Hold a quantised matrix in place of the weight."""
        del self.weight
        self.packed = held_for(self.candidate, matrix, self.experts, self.input_scale)

    def reset_parameters(self) -> None:
        """Zero the bias. The weight is left empty, since a checkpoint or the trainer always fills it."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class FineLinear(Linear):
    """A matrix that is too large to stay exact and matters too much for 4 bits. Any rounding makes it int8."""

    def keeps_its_codes(self, quantize: str | None) -> bool:
        return self.came_as == rounding.rounded_format(INT8.name, self.in_features)

    def format(self, quantize: str | None) -> MatrixFormat | None:
        return super().format(INT8.name if quantize or self.rounded_to else None)


class ExactLinear(Linear, InFloat32):
    """A small matrix whose errors would matter most, such as a router's. It is never rounded, and gives float32."""

    may_be_quantised = False

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(x.float())
        product = torch.mm(x.flatten(0, -2), self.weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
        return product if self.bias is None else product + self.bias

    def narrow(self, dtype: torch.dtype) -> None:
        """Hold the weight in the activations' type if that loses nothing. A GPU then has no input to convert."""
        if torch.equal((narrowed := self.weight.to(dtype)).float(), self.weight):
            self.weight.data = narrowed


@dataclass(frozen=True)
class ByHead:
    """One matrix of a checkpoint that holds all of a fused one's sections for each head in turn."""

    name: str
    heads: int
    order: tuple[int, ...]  # of the sections within a head

    def arranged(self, sections: list[int], stored: Tensor) -> Tensor:
        parts = stored.unflatten(0, (self.heads, -1)).split([sections[i] // self.heads for i in self.order], dim=1)
        return torch.cat([parts[self.order.index(section)].flatten(0, 1) for section in range(len(sections))])


class FusedLinear(Linear):
    """Several projections of one input as one matrix. `outputs` has their names in the checkpoint and their sizes."""

    stored_as: ByHead | None = None

    def __init__(self, inputs: int, outputs: dict[str, int], bias: bool = False, sections: Sequence[int] = ()) -> None:
        """Fuse `outputs`. `sections` are the runs of them that each have all heads, if a projection holds several."""
        super().__init__(inputs, sum(outputs.values()), bias)
        self.outputs, self._sections = outputs, list(sections or outputs.values())

    def parts(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).split(list(self.outputs.values()), dim=-1)

    def sections(self, size: int) -> list[int]:
        return self._sections

    def source(self, name: str, shape: tuple[int, ...]) -> Source:
        parent, _, leaf = name.rsplit(".", 2)
        if stored := self.stored_as:
            return Source({f"{parent}.{stored.name}.{leaf}": shape}, partial(stored.arranged, self._sections))
        return Source({f"{parent}.{part}.{leaf}": (rows, *shape[1:]) for part, rows in self.outputs.items()})


class Head(nn.Module):
    def __init__(self, hidden_size: int, vocab_size: int) -> None:
        super().__init__()
        self.lm_head = Linear(hidden_size, vocab_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """Turn hidden [N, H] into float32 logits [N, V]."""
        return self.lm_head(hidden).float()


def matrices(model: nn.Module) -> dict[str, Linear]:
    """Give the model's matrices that may be quantised, by their paths."""
    return {
        name: module for name, module in model.named_modules() if isinstance(module, Linear) and module.may_be_quantised
    }
