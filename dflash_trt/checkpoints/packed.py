"""A checkpoint's tensors, with each quantised matrix under its usual name and shape."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.layouts import Layout, layouts_of
from dflash_trt.quant.packed import MatrixFormat, Packed

SMALLEST_GROUP, LARGEST_GROUP = 16, 128  # of inputs with one scale, as TensorRT and the kernels take them

# These are for quantising activations and caches. Of them, only the scales of a matrix's inputs are read.
_FOR_ACTIVATIONS = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".k_bias", ".v_bias"),
    *(".q_scale", ".k_scale", ".v_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point"),
)


class PackedTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.shapes = {name: shape for name, shape in checkpoint.shapes.items() if not name.endswith(_FOR_ACTIVATIONS)}
        self.layouts: dict[str, Layout] = {}
        for kind in layouts_of(checkpoint.config.quantization):
            for stem in [name.removesuffix(kind.needed[0]) for name in self.shapes if name.endswith(kind.needed[0])]:
                if all(stem + suffix in self.shapes for suffix in kind.needed):
                    self._add(kind(checkpoint, stem))

    def _add(self, layout: Layout) -> None:
        for suffix in (*layout.needed, *layout.optional):
            self.shapes.pop(layout.stem + suffix, None)
        with self._explaining_faults(layout.name):
            self.layouts[layout.name], self.shapes[layout.name] = layout, layout.shape

    def tensor(self, name: str) -> Tensor:
        if name not in self.layouts:
            return self._checkpoint.tensor(name)
        packed, result = self.packed(name), torch.empty(self.shapes[name])
        rows, parts = result.flatten(0, -2), packed.split()
        for destination, part in zip(rows.split(len(parts[0].codes)), parts, strict=True):
            destination.copy_(part.expanded())
        return result

    def format(self, name: str) -> MatrixFormat | None:
        """Give a matrix's format, if it is quantised. This reads the scales and zeros, but not the codes."""
        if (layout := self.layouts.get(name)) is None:
            return None
        with self._explaining_faults(name):
            scale, zero = layout.scale(), layout.zero()
            has_zeros = bool(scale.lt(0).any() or (zero is not None and zero.any()))
            inputs, kind = layout.shape[-1], layout.kind
            group = math.gcd(_block(inputs, scale.shape[1]), inputs, LARGEST_GROUP)
            if scale.shape[1] == 1 and kind.bits == 8 and not has_zeros:
                return MatrixFormat(kind=kind.name)
            if group < SMALLEST_GROUP or (has_zeros and kind.is_float):
                raise ValueError(f"its groups have under {SMALLEST_GROUP} inputs, or its scales are negative")
            return MatrixFormat(kind=kind.name, group=group, has_zeros=has_zeros)

    def packed(self, name: str) -> Packed:
        """Read a quantised matrix, with a row for each output of each expert."""
        layout, format = self.layouts[name], self.format(name)
        assert format is not None
        outputs, inputs = math.prod(layout.shape[:-1]), layout.shape[-1]

        def regrouped(blocks: Tensor) -> Tensor:
            rows = torch.arange(outputs) // _block(outputs, len(blocks))
            columns = torch.arange(0, inputs, format.group or inputs) // _block(inputs, blocks.shape[1])
            return blocks[rows][:, columns]

        with self._explaining_faults(name):
            scale, zero = regrouped(layout.scale()), layout.zero()
            if not format.has_zeros:
                return Packed(format.kind, layout.codes(), scale)
            zero = torch.zeros_like(scale) if zero is None else regrouped(zero)
            return _with_positive_scales(Packed(format.kind, layout.codes(), scale, zero))

    def input_scale(self, name: str) -> float | None:
        """Give the scale that a quantised matrix's inputs were calibrated with, if the checkpoint has one."""
        stem = self.layouts[name].stem if name in self.layouts else None
        for suffix, power in ((".input_scale", 1), (".activation_scale", 1), (".input_global_scale", -1)):
            if stem and stem + suffix in self._checkpoint.shapes:
                scale = float(self._checkpoint.tensor(stem + suffix).float().pow(power).max())
                return scale if 0 < scale < math.inf else None
        return None

    @contextmanager
    def _explaining_faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            raise DFlashError(
                f"{self._checkpoint.source}: the quantised `{name}` cannot be read: {error!s:.120}. "
                "Download the checkpoint again, or use the unquantised one with `export --quantize`."
            ) from None


def _block(size: int, blocks: int) -> int:
    """Give the power of two that cuts an axis into that many blocks, the last of which may be short."""
    block = 1 << (-(-size // blocks) - 1).bit_length()
    if -(-size // block) != blocks:
        raise ValueError(f"{blocks} scales do not cut {size} weights into blocks of a power of two")
    return max(block, LARGEST_GROUP) if blocks == 1 else block


def _with_positive_scales(matrix: Packed) -> Packed:
    """Make all scales positive. Where one is negative, each code q and the zero become -1 - q, by inverting bits."""
    zero: Any = matrix.zero
    is_negative = matrix.scale < 0
    flips = (is_negative.to(torch.uint8) * 255).repeat_interleave(matrix.codes.shape[1] // zero.shape[1], dim=1)
    return Packed(matrix.kind, matrix.codes ^ flips, matrix.scale.abs(), torch.where(is_negative, -1 - zero, zero))
