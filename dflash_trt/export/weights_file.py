"""A graph's external weights, written one at a time so that a model larger than memory can be exported."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor, nn

from dflash_trt.bundle import quantization
from dflash_trt.bundle.graphs import CODES, ONNX_TYPES, SCALE, is_transposed
from dflash_trt.errors import DFlashError
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import ReadWeight

ALIGNMENT = 64
OUTPUTS_AT_ONCE = 2048  # bounds the float32 copies of a large head


class WeightsFile:
    def __init__(
        self, file: BinaryIO, read: ReadWeight, quantize: str | None, advance: Callable[[int], object]
    ) -> None:
        self._file, self._read, self._quantize, self._advance = file, read, quantize, advance
        self.initializers: list[ir.Value] = []

    def add(self, name: str, weight: Tensor, owner: nn.Module) -> tuple[ir.Value, list[ir.Node]]:
        """Store the weight behind a placeholder. Gives its value in the graph, and the nodes that make that value."""
        self._advance(weight.numel())
        is_matrix = isinstance(owner, Linear) and weight.dim() == 2
        if self._quantize and is_matrix and owner.may_be_quantised:
            return self._add_quantised(name, *self._codes_and_scales(name, self._quantize, weight.dtype))
        values = self._read(name)
        if not (is_matrix and is_transposed(name)):
            return self._write(name, converted(name, values, weight.dtype)), []
        matrix = torch.empty(values.shape[::-1], dtype=weight.dtype)
        for part, rows in zip(matrix.split(OUTPUTS_AT_ONCE, 1), values.split(OUTPUTS_AT_ONCE), strict=True):
            part.copy_(converted(name, rows, weight.dtype).T)
        return self._write(name, matrix), []

    def _codes_and_scales(self, name: str, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Those of the checkpoint if it has any, so that no weight is rounded twice."""
        if hasattr(self._read, "quantised") and (own := self._read.quantised(name)):
            return own[0], converted(name, own[1].float().clamp(min=quantization.SMALLEST_SCALE), dtype)
        parts = [
            quantization.quantize(converted(name, rows, torch.float32).T, kind, dtype)
            for rows in self._read(name).split(OUTPUTS_AT_ONCE)
        ]
        codes, scale = (torch.cat(pieces, dim=-1) for pieces in zip(*parts, strict=True))
        return codes, scale

    def _add_quantised(self, name: str, codes: Tensor, scale: Tensor) -> tuple[ir.Value, list[ir.Node]]:
        is_int4, inputs_axis = self._quantize == "int4", 0 if is_transposed(name) else 1
        layout = {"axis": inputs_axis, "block_size": len(codes) // len(scale)} if is_int4 else {"axis": 1 - inputs_axis}
        if inputs_axis:
            codes, scale = codes.t(), scale.t()
        inputs = [self._write(name + CODES, codes, int4=is_int4), self._write(name + SCALE, scale)]
        node = ir.node("DequantizeLinear", inputs, layout)
        return node.outputs[0], [node]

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
