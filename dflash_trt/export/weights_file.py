"""A graph's external weights, written one at a time as the graph asks for them."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor

from dflash_trt.bundle import quantization
from dflash_trt.bundle.builder import Builder
from dflash_trt.bundle.graphs import CODES, ONNX_TYPES, SCALE, is_matrix
from dflash_trt.checkpoints.weights import ReadWeight
from dflash_trt.errors import DFlashError
from dflash_trt.models.drafter import weight_dtype

ALIGNMENT = 64
OUTPUTS_AT_ONCE = 2048  # bounds the float32 copies of a large head


class WeightsFile:
    def __init__(
        self,
        file: BinaryIO,
        read: ReadWeight,
        dtype: torch.dtype,
        quantize: str | None,
        advance: Callable[[int], object],
    ) -> None:
        self._file, self._read, self._dtype, self._quantize, self._advance = file, read, dtype, quantize, advance
        self.initializers: list[ir.Value] = []

    def add(self, g: Builder, name: str) -> ir.Value:
        """Store a weight, and give the value that stands for it in the graph."""
        weight, dtype = self._read(name), weight_dtype(name, self._dtype)
        self._advance(weight.numel())
        if not is_matrix(name, weight.dim()):
            return self._write(name, converted(name, weight, dtype))
        # The fusing projection meets features of very unequal size, so its small weights matter.
        if not self._quantize or name == "fc.weight":
            matrix = torch.empty(weight.shape[::-1], dtype=dtype)
            for part, rows in zip(matrix.split(OUTPUTS_AT_ONCE, 1), weight.split(OUTPUTS_AT_ONCE), strict=True):
                part.copy_(converted(name, rows, dtype).T)
            return self._write(name, matrix)
        parts = [
            quantization.quantize(converted(name, rows, torch.float32).T, self._quantize, dtype)
            for rows in weight.split(OUTPUTS_AT_ONCE)
        ]
        codes, scale = (torch.cat(pieces, dim=-1) for pieces in zip(*parts, strict=True))
        size = quantization.block_size(self._quantize, len(codes))
        layout = {"axis": 0, "block_size": size} if size else {"axis": 1}
        inputs = self._write(name + CODES, codes, int4=self._quantize == "int4"), self._write(name + SCALE, scale)
        return g.op("DequantizeLinear", *inputs, dtype=ONNX_TYPES[dtype], **layout)

    def _write(self, name: str, tensor: Tensor, *, int4: bool = False) -> ir.Value:
        data = quantization.pack_int4(tensor) if int4 else tensor.contiguous().view(-1).view(torch.uint8)
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        offset = self._file.tell()
        self._file.write(data.numpy().data)
        dtype, shape = ir.DataType.INT4 if int4 else ONNX_TYPES[tensor.dtype], ir.Shape(tensor.shape)
        stored = ir.ExternalTensor(Path(self._file.name).name, offset, len(data), dtype, shape=shape, name=name)
        self.initializers.append(ir.Value(name=name, shape=shape, type=ir.TensorType(dtype), const_value=stored))
        return self.initializers[-1]


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if not all(bound.isfinite() for bound in result.aminmax()):
        raise DFlashError(
            f"The weight `{name}` is not finite in {str(dtype).removeprefix('torch.')}. "
            "Use --dtype bfloat16 or float32; if that fails too, the checkpoint is damaged."
        )
    return result
