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
        """[B, S] or [B, S, n] along the path."""
        if self.rows is None:
            return by_row[:, : self.longest]
        return by_row.gather(1, self.rows) if by_row.ndim == 2 else take_rows(by_row, self.rows)


def chain_layout(slots: int, rows: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The depth [B, S] and ancestors [B, S, S] of rows that simply follow one another."""
    depth = torch.arange(rows, device=device)
    return depth.expand(slots, -1), (depth[:, None] >= depth).expand(slots, -1, -1)


def comb_layout(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As `chain_layout` for one slot, where every odd row is a leaf beside the chain of the even ones."""
    depth, ancestors = chain_layout(1, rows, device)
    ancestors = (ancestors & (depth[:, None] % 2 == 0)) | torch.eye(rows, dtype=torch.bool, device=device)
    return ancestors.sum(-1) - 1, ancestors


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x [B, S, H] at rows [B, R] -> [B, R, H]."""
    return x.gather(1, rows[:, :, None].expand(-1, -1, x.shape[2]))
