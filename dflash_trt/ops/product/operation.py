"""The record of the packed product, and its trial."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_trt.ops.operation import Operation, Random, Trial, Work
from dflash_trt.ops.product.product import packed_product
from dflash_trt.quant.kinds import FP4, FP8, INT4, INT8, KINDS
from dflash_trt.quant.packed import MatrixFormat, Packed


def random_matrix(random: Random, format: MatrixFormat, outputs: int, inputs: int, dtype: torch.dtype) -> Packed:
    kind, groups = KINDS[format.kind], inputs // (format.group or inputs)
    codes = random.below(256, outputs, inputs // kind.in_a_byte, dtype=torch.uint8)
    if kind is FP8:
        codes &= 0xBF  # which leaves out NaN and the largest values
    zero = (4 * random.uniform(outputs, groups, dtype=dtype)).round() if format.has_zeros else None
    return Packed(kind.name, codes, random.uniform(outputs, groups, dtype=dtype) / 64, zero)


@dataclass(frozen=True)
class ProductTrial(Trial):
    format: MatrixFormat
    outputs: int
    inputs: int

    def __str__(self) -> str:
        return f"a matrix of {self.outputs} x {self.inputs} in {self.format}"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Work]:
        """The rows of a round and of a prompt."""
        random = Random(device)
        matrix = random_matrix(random, self.format, self.outputs, self.inputs, dtype)

        def work(x: Tensor, candidate: str) -> list[Tensor]:
            return [packed_product(x, matrix.kind, matrix.codes, matrix.scale, matrix.zero, candidate)]

        return [partial(work, random.normal(rows, self.inputs, dtype=dtype)) for rows in (16, 200)]


PRODUCT = Operation(
    "product",
    examples=tuple(
        ProductTrial(format, 5120, 17408)  # the down projection of Qwen3.5-27B
        for format in (
            MatrixFormat(kind=INT4.name, group=64),
            MatrixFormat(kind=INT4.name, group=128, has_zeros=True),
            MatrixFormat(kind=INT8.name),
            MatrixFormat(kind=FP8.name, group=128),
            MatrixFormat(kind=FP4.name, group=32),
        )
    ),
)
