"""Where a step's rows lie in a cache and what each sees, in the kernels' form and as a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dflash_trt.ops.rows import DECODE_ROWS


@dataclass(frozen=True)
class AttentionSpec:
    """The constants of one layer's attention."""

    epsilon: float = 0.0  # of the norms on queries and keys, or 0 if there are none
    scale: float = 1.0
    window: int = 0  # 0 if every position is seen
    ring: bool = False
    sinks: bool = False
    paged: bool = False  # the caches are a pool, and a page table follows them. See `pages.py`
    rounded: bool = False  # its rows hold int8

    def first_row(self, position: Tensor) -> Tensor:
        """[B]: where a step's rows are written after position [B] tokens."""
        return position.clamp(max=self.window) if self.ring else position

    def offsets(self, position: Tensor, span: Tensor, step_rows: int) -> Tensor:
        """[B, W]: for each row that attention reads, the position that it holds less position [B].

        So the committed rows are negative, and the step's own rows count up from 0.
        """
        if not self.ring:
            return span - position[:, None]
        rows = span[: self.window + step_rows]
        in_step = rows - self.first_row(position)[:, None]
        age = (position[:, None] - 1 - rows).clamp(min=0).fmod(self.window) + 1
        return torch.where(in_step < 0, -age, in_step)


@dataclass
class Layout:
    """What each query sees. The kernel works that out from the first four, and torch and ONNX read the mask."""

    position: Tensor  # [B], the tokens committed before the step
    first_query: Tensor  # [B], the step's first row that is a query. All queries see the rows before it
    depth: Tensor  # [B, Q], each query's position less that of the first
    sees: Tensor  # int32 [B, Q], with bit i set if the query sees the row of query i
    mask: Callable[[], Tensor]  # gives [B, 1, Q, W]


def as_bits(sees: Tensor) -> Tensor:
    """Booleans [B, Q, Q] -> int32 [B, Q]. Columns past the 32nd are dropped."""
    first = sees[:, :, :DECODE_ROWS].int()
    return (first * _bit_values(sees.device)[: first.shape[2]]).sum(-1, dtype=torch.int32)


def _bit_values(device: torch.device) -> Tensor:
    if torch.compiler.is_exporting():  # as a constant, since TensorRT has no shifts
        return torch.tensor([1 << bit for bit in range(DECODE_ROWS - 1)] + [-(1 << 31)], dtype=torch.int32)
    return 1 << torch.arange(DECODE_ROWS, dtype=torch.int32, device=device)


def tree_layout(spec: AttentionSpec, position: Tensor, depth: Tensor, ancestors: Tensor, span: Tensor) -> Layout:
    """For rows with depth [B, S] and ancestors [B, S, S] after position [B] tokens. span is arange(W)."""
    sees, rows = ancestors, depth.shape[1]
    if spec.window:
        sees = sees & (depth[:, :, None] - depth[:, None] < spec.window)

    def mask() -> Tensor:
        offsets = spec.offsets(position, span, rows)[:, None]
        committed = offsets < 0
        if spec.window:
            committed = committed & ((depth[:, :, None] - offsets < spec.window) | is_unread(offsets, rows - 1))
        columns = torch.where(offsets < rows, offsets, 0).clamp(min=0).expand(-1, rows, -1)
        related = sees.int().gather(2, columns).bool()  # older TensorRT gathers no booleans
        return (committed | (related & (offsets >= 0) & (offsets < rows)))[:, None]

    return Layout(position, torch.zeros_like(position), depth.contiguous(), as_bits(sees), cache(mask))


def is_unread(offsets: Tensor, step_row: Tensor | int) -> Tensor:
    """Whether attention stops reading before that row of the step, as it may for an idle slot.

    Such a slot's results are not used. But a window could leave it nothing to see, and it would write NaNs.
    """
    return offsets[..., -1:] < step_row
