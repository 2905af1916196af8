"""A kernel's named ports, and its launch for given shapes. The torch backend and both kinds of plugin share these.

A size may be a number, or one of TensorRT's symbols for a size that is still open. Those have +, -, * and //,
but only with the symbol on the left. The first size of every shape is always a symbol there.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dflash_trt.base.device import multiprocessors

Spec = TypeVar("Spec")  # a frozen dataclass of numbers with defaults, which a plugin takes as its fields
Shapes = Mapping[str, Sequence[Any]]
Ports = Mapping[str, torch.dtype | None]
Fields = Mapping[str, float]
MODEL_TYPE = None  # of a port that has the type of the model's activations


@dataclass(frozen=True)
class Machine:
    multiprocessors: int = 1
    itemsize: int = 2  # of the model's type
    is_plugin: bool = True  # whose outputs' shapes are settled before its inputs' are known


@dataclass(frozen=True)
class Launch:
    grid: tuple[Any, ...]
    sizes: dict[str, Any]
    constants: dict[str, Any]
    output_shapes: list[tuple[Any, ...]]
    warps: int = 4
    stages: int = 2  # tiles that are being loaded at once
    registers: int | None = None  # that a thread may take, where the assembler would take fewer and spill

    @property
    def options(self) -> dict[str, int]:
        """Triton's options for compiling it."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options | ({"maxnreg": self.registers} if self.registers else {})


@dataclass(frozen=True, eq=False)
class Kernel(Generic[Spec]):
    """A Triton function with named ports. It takes the inputs, the sizes and then the outputs, as TensorRT calls it."""

    name: str  # as a plugin
    source: str  # its operation's folder, and its name in the `kernels.py` there
    spec: type[Spec]
    plan: Callable[[Spec, Shapes, Machine], Launch]
    inputs: Ports
    outputs: Ports
    in_place: Mapping[str, str] = field(default_factory=dict)  # outputs that lie in an input's memory
    strided: str | None = None  # an input that may be some columns of a wider tensor, with the size `row_stride`

    @property
    def function(self) -> Any:
        operation, _, name = self.source.partition(".")
        return getattr(kernels_of(operation), name)

    def fields(self, spec: Any = None, machine: Machine | None = None) -> dict[str, float]:
        """Give a spec and a machine as a plugin's fields. Without arguments, give their defaults."""
        spec = spec or self.spec()
        values = asdict(spec) | asdict(machine or Machine())
        return {name: float(value) for name, value in values.items()}

    def planned(self, fields: Fields, shapes: Sequence[Sequence[Any]]) -> Launch:
        """Plan the launch from a plugin's fields, and the shapes of its inputs in order."""
        by_name = dict(zip(self.inputs, shapes, strict=False))
        return self.plan(_from_fields(self.spec, fields), by_name, _from_fields(Machine, fields))

    def model_type_among(self, input_types: Sequence[Any]) -> Any:
        """Pick the model's type out of the inputs' types, or give None if no input has it."""
        return next((given for given, fixed in zip(input_types, self.inputs.values(), strict=False) if not fixed), None)

    def run(self, launch: Launch, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Launch the kernel on the current stream."""
        sizes = launch.sizes
        if self.strided:
            sizes = sizes | {"row_stride": row_stride(inputs[list(self.inputs).index(self.strided)])}
        self.function[launch.grid](*inputs, *sizes.values(), *outputs, **launch.constants, **launch.options)

    def __call__(self, spec: Spec, strides: Mapping[str, int] | None = None, /, **given: Tensor) -> list[Tensor]:
        """Launch from torch. The outputs are new tensors, but for those that are given or are written in place.

        `strides` replace the plan's sizes, for a given output that is part of a larger tensor.
        """
        inputs = [given[name] for name in self.inputs]
        dtype, device = self.model_type_among([tensor.dtype for tensor in inputs]) or torch.float32, inputs[0].device
        shapes = {name: tensor.shape for name, tensor in given.items()}
        launch = self.plan(spec, shapes, Machine(multiprocessors(device), dtype.itemsize, is_plugin=False))
        given |= {output: given[source] for output, source in self.in_place.items()}
        outputs = [
            given[name] if name in given else inputs[0].new_empty(shape, dtype=fixed or dtype)
            for (name, fixed), shape in zip(self.outputs.items(), launch.output_shapes, strict=True)
        ]
        self.run(replace(launch, sizes=launch.sizes | dict(strides or {})), inputs, outputs)
        return outputs


def kernels_of(operation: str) -> ModuleType:
    """Import an operation's kernels. This waits for their first use, since nothing else needs Triton."""
    return import_module(f"dflash_trt.ops.{operation}.kernels")


def _from_fields(kind: Any, fields: Fields) -> Any:
    return kind(**{entry.name: entry.type(fields[entry.name]) for entry in dataclasses.fields(kind)})  # type: ignore[operator]


def row_stride(columns: Tensor) -> int:
    """Give the stride between the rows of [B, S, ...], whose last axes are adjacent columns of a contiguous tensor."""
    slots, rows = columns.shape[:2]
    stride = columns.stride(1 if rows > 1 else 0)  # that of an axis of length 1 means nothing
    if not (slots == 1 or columns.stride(0) == rows * stride) or not columns[0, 0].is_contiguous():
        raise ValueError("rows must be adjacent columns of a contiguous projection")
    return stride


def ceil_div(size: Any, by: Any) -> Any:
    return (by + size - 1) // by if isinstance(size, int) else (size + by - 1) // by


def at_least_once(room: int, size: Any) -> Any:
    """Give how often the size goes into the room, or else 1. TensorRT's symbols have no maximum."""
    times = (size * 0 + room) // size
    return times + (size * 0 + 1) // (times + 1)


def power_of_2(size: int) -> int:
    """Round a size up to a power of 2."""
    return 1 << (size - 1).bit_length()
