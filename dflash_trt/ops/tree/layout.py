"""How the rows of one step relate to each other. A prefill chunk and a chain are trees with a single branch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Tree:
    """S rows in each of B slots, the anchor first and every parent before its children."""

    tokens: Tensor  # [B, S]
    depth: Tensor  # [B, S]
    ancestors: Tensor  # [B, S, S], each row among its own
    parents: Tensor  # [B, S], the anchor being its own


@dataclass
class Path:
    """The accepted rows of a tree: count [B] of them, padded with later rows to `longest`."""

    count: Tensor
    longest: int
    rows: Tensor | None = None  # [B, longest]. A chain's are its first, and need no index.

    @property
    def tensors(self) -> list[Tensor]:
        return [self.count] if self.rows is None else [self.count, self.rows]

    def take(self, by_row: Tensor) -> Tensor:
        """Take the path's rows from a tensor [B, S] or [B, S, n]."""
        if self.rows is None:
            return by_row[:, : self.longest]
        return by_row.gather(1, self.rows) if by_row.ndim == 2 else take_rows(by_row, self.rows)


def chain_layout(slots: int, rows: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Give the depth [B, S] and ancestors [B, S, S] of rows that simply follow one another."""
    depth = torch.arange(rows, device=device)
    return depth.expand(slots, -1), (depth[:, None] >= depth).expand(slots, -1, -1)


def comb_layout(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Give one slot's depth and ancestors, where every odd row is a leaf beside the chain of the even ones."""
    depth, ancestors = chain_layout(1, rows, device)
    ancestors = (ancestors & (depth[:, None] % 2 == 0)) | torch.eye(rows, dtype=torch.bool, device=device)
    return ancestors.sum(-1) - 1, ancestors


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Take rows [B, R] from x [B, S, H], which gives [B, R, H]."""
    return x.gather(1, rows[:, :, None].expand(-1, -1, x.shape[2]))


@dataclass(eq=False)
class Lineage:
    """The rows before each row of a step, on its own path. Committed rows have negative numbers."""

    depth: Tensor  # [B, S]. Padding, which has -1, is taken for a root
    ancestors: Tensor  # [B, S, S]

    def __post_init__(self) -> None:
        self.depth = self.depth.clamp(min=0)
        slots, rows = self.depth.shape
        columns = torch.where(self.ancestors, self.depth[:, None], rows)  # the last takes all that is no ancestor
        numbers = torch.arange(rows, dtype=torch.int32, device=self.depth.device).expand(slots, rows, rows)
        self.by_depth = numbers.new_zeros(slots, rows, rows + 1).scatter(2, columns, numbers)  # each row's ancestors

    def rows_at(self, depths: Tensor) -> Tensor:
        """Give the rows at depths [B, S, n] on each row's path. None may be deeper than that row."""
        return torch.where(depths < 0, depths, self.by_depth.gather(2, depths.clamp(min=0)))

    def rows_back(self, count: int, stride: int = 1) -> Tensor:
        """Give [B, S, count]: the rows that lie (count - 1) * stride, ..., stride and 0 positions before each."""
        distances = torch.arange((1 - count) * stride, 1, stride, device=self.depth.device)
        return self.rows_at(self.depth[:, :, None] + distances)


def take_recent(history: Tensor, step: Tensor, rows: Tensor) -> Tensor:
    """Take a `Lineage`'s rows [B, S, n] from a step [B, S, w] and the history [B, h, w] before it, as [B, S, n, w]."""
    taken = take_rows(torch.cat([history, step], dim=1), rows.flatten(1) + history.shape[1])
    return taken.view(*rows.shape, step.shape[2])
