"""Matrices in the fewest bits that hold them exactly, in the order in which our kernel reads them."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.ops.launch import ceil_div
from dflash_trt.quant.kinds import FP8, INT8
from dflash_trt.quant.packed import Packed

STORAGES = {torch.bfloat16: 2, torch.float16: 3, torch.int8: 4}  # as `Storage` in tiles.h
_WEIGHTS_AT_ONCE = 1 << 19  # which stay in the processor's cache while they are checked and reordered


@dataclass(frozen=True)
class Narrow:
    values: Tensor  # [experts, outputs, inputs], in any type and with any strides
    dtype: torch.dtype  # that is to hold them
    scales: Tensor | None = None  # [experts * outputs]

    @classmethod
    def of(cls, matrix: Tensor | Packed, experts: int) -> "Narrow | None":
        """Narrow a matrix [experts * outputs, inputs] if a sample of it fits. `in_panels` checks the rest."""
        if isinstance(matrix, Packed):
            if matrix.scale.shape[1] > 1 or matrix.zero is not None or matrix.kind not in (INT8.name, FP8.name):
                return None
            codes, scales = matrix.codes.unflatten(0, (experts, -1)), matrix.scale[:, 0].float().contiguous()
            if matrix.kind == FP8.name:
                return cls(codes.view(torch.float8_e4m3fn), torch.bfloat16, scales)
            return None if matrix.inputs % 2 else cls(codes.view(torch.int8), torch.int8, scales * 2.0**-24)
        sample = matrix[:64, :64]
        exact = (kind for kind in (torch.bfloat16, torch.float16) if torch.equal(sample.to(kind).float(), sample))
        return cls(matrix.unflatten(0, (experts, -1)), dtype) if (dtype := next(exact, None)) else None

    def in_panels(self, panel: int) -> Tensor | None:
        """Give the weights as [experts, panels, inputs, panel], or None if any would change."""
        experts, outputs, inputs = self.values.shape
        panels = _empty((experts, ceil_div(outputs, panel), inputs, panel), self.dtype)
        step = max(1, _WEIGHTS_AT_ONCE // (inputs * panel))
        for expert_panels, matrix in zip(panels, self.values, strict=True):
            for destination, rows in zip(expert_panels.split(step), matrix.split(step * panel), strict=True):
                narrowed = rows.to(self.dtype)
                if rows.dtype == torch.float32 and not torch.equal(narrowed.float(), rows):
                    return None
                if missing := -len(rows) % panel:
                    narrowed = F.pad(narrowed, (0, 0, 0, missing))
                by_panel = narrowed.unflatten(0, (-1, panel)).transpose(1, 2)
                if self.dtype == torch.int8:  # a word holds two outputs for each of two inputs
                    by_panel = by_panel.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
                destination.view(by_panel.shape).copy_(by_panel)
        return panels


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate an aligned tensor through NumPy, which asks for huge pages. Weights stream faster from those."""
    size = int(np.prod(shape)) * dtype.itemsize
    room = torch.from_numpy(np.empty(size + 64, np.uint8))
    return room[-room.data_ptr() % 64 :][:size].view(dtype).view(shape)
