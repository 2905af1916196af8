"""A graph's external weights, written one at a time so that a model larger than memory can be exported."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor, nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.onnx_builder import ONNX_TYPES
from dflash_trt.bundle.graphs import is_transposed, read_graph, transposed_codes
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.quant import rounding
from dflash_trt.quant.packed import MatrixFormat, Packed
from dflash_trt.quant.stored_matrix import CODE_TYPES, CODES, SCALE, ZERO, StoredMatrix

ALIGNMENT = 64
OUTPUTS_AT_ONCE = 2048  # bounds the copies of a large head


class WeightsFile:
    def __init__(
        self,
        file: BinaryIO,
        read: ReadWeight,
        quantize: str | None,
        advance: Callable[[int], object],
        moments: dict[str, Tensor],
    ) -> None:
        """Prepare to write what `read` gives. It also has a method `packed`, if any matrix came quantised.

        The `moments` of a matrix's inputs are taken out as they are used.
        """
        self._file, self._quantize, self._advance, self._moments = file, quantize, advance, moments
        self._read: Any = read
        self.initializers: list[ir.Value] = []
        self.recoding_errors: list[float] = []  # for each matrix that was quantised twice, relative to its size

    def add(self, name: str, weight: Tensor, owner: nn.Module) -> ir.Value | StoredMatrix:
        """Store the weight behind a placeholder."""
        self._advance(weight.numel())
        if not (isinstance(owner, Linear) and weight.dim() == 2):
            return self._write(name, converted(name, self._read(name), weight.dtype))
        if format := owner.format(self._quantize):
            return self._write_packed(name, self._packed(name, owner, format.kind, weight.dtype), format)

        values = self._read(name)
        if not is_transposed(name):
            return self._write(name, converted(name, values, weight.dtype))
        matrix = torch.empty(values.shape[::-1], dtype=weight.dtype)
        for part, rows in zip(matrix.split(OUTPUTS_AT_ONCE, 1), values.split(OUTPUTS_AT_ONCE), strict=True):
            part.copy_(converted(name, rows, weight.dtype).T)
        return self._write(name, matrix)

    def _packed(self, name: str, owner: Linear, kind: str, dtype: torch.dtype) -> Packed:
        if owner.keeps_its_codes(self._quantize):
            packed = self._read.packed(name).with_scales_in(dtype)
            converted(name, packed.scale, dtype)
            return packed
        values = self._read(name)
        packed = rounding.quantize(converted(name, values, values.dtype), kind, dtype, self._moments.pop(name, None))
        if owner.came_as:
            sample = slice(None, None, max(1, len(values) // OUTPUTS_AT_ONCE))
            error = (packed.rows(sample).expanded() - values[sample]).norm() / values[sample].norm().clamp(min=1e-20)
            self.recoding_errors.append(float(error))
        return packed

    def _write_packed(self, name: str, packed: Packed, format: MatrixFormat) -> StoredMatrix:
        def laid_out(suffix: str, by_output: Tensor) -> ir.Value:
            by_group = by_output.T if is_transposed(name) else by_output
            return self._write(name + suffix, by_group if format.group else by_output[:, 0])

        codes, shape = packed.codes, (len(packed.codes), packed.inputs)
        if is_transposed(name):
            codes, shape = transposed_codes(codes, packed.kind), shape[::-1]
        return StoredMatrix(
            self._write(name + CODES, codes, CODE_TYPES[packed.kind], shape),
            laid_out(SCALE, packed.scale),
            None if packed.zero is None else laid_out(ZERO, packed.zero),
            inputs_axis=0 if is_transposed(name) else 1,
        )

    def _write(
        self, name: str, tensor: Tensor, dtype: ir.DataType | None = None, sizes: tuple[int, ...] = ()
    ) -> ir.Value:
        data = tensor.contiguous().view(-1).view(torch.uint8)
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        offset = self._file.tell()
        self._file.write(data.numpy().data)

        dtype, shape = dtype or ONNX_TYPES[tensor.dtype], ir.Shape(sizes or tensor.shape)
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


class EarlierWeights:
    """The same weights as an earlier export has written them. Its file is copied, and none is converted again."""

    def __init__(self, earlier: Bundle, graph: str, folder: Path) -> None:
        # Not a hard link, which ONNX refuses to follow.
        shutil.copyfile(earlier.path(f"{graph}.weights"), folder / f"{graph}.weights")
        stored = read_graph(earlier, graph).graph.initializers
        self._values = {
            name: ir.val(name, const_value=value.const_value)
            for name, value in stored.items()
            if isinstance(value.const_value, ir.ExternalTensor)
        }
        self.initializers = list(self._values.values())

    def add(self, name: str, weight: Tensor, owner: nn.Module) -> ir.Value | StoredMatrix:
        if name in self._values:
            return self._values[name]
        codes, scale, zero = self._values[name + CODES], self._values[name + SCALE], self._values.get(name + ZERO)
        return StoredMatrix(codes, scale, zero, inputs_axis=0 if is_transposed(name) else 1)
