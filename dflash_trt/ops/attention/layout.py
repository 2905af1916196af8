"""Where a step's rows lie in a cache and what each sees, in the kernels' form and as a mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    paged: bool = False  # the caches are a pool, and a block table follows them. See `pages.py`
    rounded: bool = False  # its rows hold int8
    chosen: int = 0  # the rows that each query has a list of, or 0 if it sees all before it
    looks_ahead: bool = False  # a picture's rows see each other

    def first_row(self, position: Tensor) -> Tensor:
        """Give the row [B] from which a step is written after position [B] tokens."""
        return position.clamp(max=self.window) if self.ring else position

    def offsets(self, position: Tensor, span: Tensor, step_rows: int) -> Tensor:
        """Give the position that each row of the span holds, less position [B], as [B, W].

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
    sees: Tensor  # int32 [B, Q], with bit i set if the query sees the row of query i. See also `tree_layout`
    mask: Callable[[], Tensor]  # gives [B, 1, Q, W]
    committed: int | None = None  # the position, if the step is one slot's chain and the host knows where it starts
    chosen: Tensor | None = None  # int32 [B, Q, n], in sparse attention: the cache's rows that each sees, or -1


def as_bits(sees: Tensor) -> Tensor:
    """Pack booleans [B, Q, Q] into int32 [B, Q]. Columns past the 32nd are dropped."""
    first = sees[:, :, :DECODE_ROWS].int()
    return (first * _bit_values(first.shape[2], sees.device)).sum(-1, dtype=torch.int32)


def _bit_values(count: int, device: torch.device) -> Tensor:
    if not torch.compiler.is_exporting():
        return 1 << torch.arange(count, dtype=torch.int32, device=device)
    # TensorRT has no shifts, and torch 2.11 cannot export a slice of a constant whose length is symbolic.
    values = torch.tensor([1 << bit for bit in range(DECODE_ROWS - 1)] + [-(1 << 31)], dtype=torch.int32)
    return values.index_select(0, torch.arange(count))


def tree_layout(
    spec: AttentionSpec, position: Tensor, depth: Tensor, ancestors: Tensor, span: Tensor, reach: Tensor | None = None
) -> Layout:
    """Lay out rows with depth [B, S] and ancestors [B, S, S] after position [B] tokens. span is arange(W).

    If the layer looks ahead, each row also sees reach [B, S, 2] rows before and after it. A step that is too long
    for bits has those two numbers in the halves of `sees`.
    """
    sees, rows = ancestors, depth.shape[1]
    if spec.window:
        sees = sees & (depth[:, :, None] - depth[:, None] < spec.window)
    if spec.looks_ahead and reach is not None:
        numbers, (behind, ahead) = torch.arange(rows, device=depth.device), reach.unbind(2)
        distance = numbers - numbers[:, None]
        sees = sees | ((distance <= ahead[:, :, None]) & (-distance <= behind[:, :, None]))
        packed = torch.where(numbers[-1:] < DECODE_ROWS, as_bits(sees), (behind * (1 << 16) + ahead).int())
    else:
        packed = as_bits(sees)

    def mask() -> Tensor:
        offsets = spec.offsets(position, span, rows)[:, None]
        committed = offsets < 0
        if spec.window:
            committed = committed & ((depth[:, :, None] - offsets < spec.window) | is_unread(offsets, rows - 1))
        columns = torch.where(offsets < rows, offsets, 0).clamp(min=0).expand(-1, rows, -1)
        related = sees.int().gather(2, columns).bool()  # older TensorRT gathers no booleans
        return (committed | (related & (offsets >= 0) & (offsets < rows)))[:, None]

    return Layout(position, torch.zeros_like(position), depth.contiguous(), packed, cache(mask))


def sparse_layout(dense: Layout, chosen: Tensor, span: Tensor) -> Layout:
    """Narrow a layout to the chosen rows [B, Q, n]. Each query has at least one."""

    def mask() -> Tensor:
        # An empty place repeats the last row. An idle slot's rows may lie beyond the span, and must not all be lost.
        rows = torch.where(chosen < 0, chosen.amax(2, keepdim=True), chosen).long()
        rows = torch.minimum(rows, span[-1:])
        seen = chosen.new_zeros(*chosen.shape[:2], span.shape[0]).scatter(2, rows, torch.ones_like(chosen))
        return (seen > 0)[:, None]

    return replace(dense, mask=mask, committed=None, chosen=chosen)


def is_unread(offsets: Tensor, step_row: Tensor | int) -> Tensor:
    """Whether attention stops reading before that row of the step, as it may for an idle slot.

    Such a slot's results are not used. But a window could leave it nothing to see, and it would write NaNs.
    """
    return offsets[..., -1:] < step_row
