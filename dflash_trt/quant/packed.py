"""Matrices that stay quantised in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from dflash_trt.base.validation import Record, one_of
from dflash_trt.quant.kinds import FP4, INT4, INT8, KINDS

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # of each E2M1 code
SMALLEST_SCALE = 1e-7  # TensorRT takes only positive ones

_WEIGHTS_AT_ONCE = 1 << 24  # bounds what is expanded at any moment


class MatrixFormat(Record):
    kind: Annotated[str, one_of(KINDS)]
    group: int | None = None  # how many adjacent inputs share a scale. None is all of them
    has_zeros: bool = False

    def __str__(self) -> str:
        return self.kind + (
            f" (groups of {self.group}{', with zeros' if self.has_zeros else ''})" if self.group else ""
        )

    def bytes_per_weight(self, scale_bytes: int) -> float:
        return KINDS[self.kind].bits / 8 + (scale_bytes * (1 + self.has_zeros) / self.group if self.group else 0)

    @classmethod
    def common_to(cls, formats: "Sequence[MatrixFormat | None]") -> "MatrixFormat | None":
        """Give a format that holds all of these exactly, or None unless they are of one kind."""
        known = [format for format in formats if format]
        if len(known) < len(formats) or len({format.kind for format in known}) != 1:
            return None
        group = min((format.group for format in known if format.group), default=None)
        return cls(kind=known[0].kind, group=group, has_zeros=any(format.has_zeros for format in known))


@dataclass(frozen=True)
class Packed:
    """A quantised matrix, whose weights are (a code's value - zero) * scale. Every tensor has a row per output."""

    kind: str
    codes: Tensor  # uint8 [outputs, inputs], or [outputs, inputs / 2] with the first of each pair in the low half
    scale: Tensor  # [outputs, groups]
    zero: Tensor | None = None  # like the scales

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1] * KINDS[self.kind].in_a_byte

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        zero = None if self.zero is None else function(self.zero)
        return Packed(self.kind, function(self.codes), function(self.scale), zero)

    def rows(self, which: slice | Tensor) -> "Packed":
        return self.map(lambda tensor: tensor[which])

    def split(self) -> "list[Packed]":
        """Split the rows into parts that are small enough to expand."""
        outputs = max(1, _WEIGHTS_AT_ONCE // self.inputs)
        return [self.rows(slice(start, start + outputs)) for start in range(0, len(self.codes), outputs)]

    def with_scales_in(self, dtype: torch.dtype) -> "Packed":
        zero = None if self.zero is None else self.zero.to(dtype)
        return replace(self, scale=self.scale.float().clamp(min=SMALLEST_SCALE).to(dtype), zero=zero)

    def expanded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Give the dequantised weights [outputs, inputs]."""
        values = _values(self.kind, self.codes).to(dtype).unflatten(-1, (self.scale.shape[-1], -1))
        if self.zero is not None:
            values -= self.zero[..., None]
        return values.mul_(self.scale[..., None]).flatten(-2)

    @classmethod
    def joined(cls, parts: "Sequence[Packed]", combine: Callable[..., Tensor]) -> "Packed":
        """Join parts of one kind into one matrix. `combine` puts their rows in order."""
        groups = max(part.scale.shape[-1] for part in parts)

        def finest(tensors: Sequence[Tensor]) -> Tensor:
            return combine(*(tensor.repeat_interleave(groups // tensor.shape[-1], dim=-1) for tensor in tensors))

        zero = None
        if any(part.zero is not None for part in parts):
            zero = finest([torch.zeros_like(part.scale) if part.zero is None else part.zero for part in parts])
        codes = combine(*(part.codes for part in parts))
        return cls(parts[0].kind, codes, finest([part.scale for part in parts]), zero)


def nibbles(pairs: Tensor) -> Tensor:
    """Unpack uint8 [..., n] into [..., 2n], each from 0 to 15."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def in_pairs(codes: Tensor) -> Tensor:
    """Pack the low halves of uint8 [..., 2n] into [..., n]."""
    return (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)


def _values(kind: str, codes: Tensor) -> Tensor:
    if kind == INT4.name:
        return (nibbles(codes) << 4).view(torch.int8) >> 4
    if kind == FP4.name:  # by arithmetic, since a CUDA graph could not upload a table
        code = nibbles(codes).view(torch.int8)
        size = code & 7
        doubled = torch.where(size < 2, size, (2 + (size & 1)) << ((size >> 1) - 1).clamp(min=0))
        return torch.where(code < 8, doubled, -doubled).half() / 2
    return codes.view(torch.int8 if kind == INT8.name else torch.float8_e4m3fn)
