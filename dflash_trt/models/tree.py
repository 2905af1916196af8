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


def chain_layout(slots: int, rows: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The depth [B, S] and ancestors [B, S, S] of rows that simply follow one another."""
    depth = torch.arange(rows, device=device)
    return depth.expand(slots, -1), (depth[:, None] >= depth).expand(slots, -1, -1)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x [B, S, H] at rows [B, R] -> [B, R, H]."""
    return x.gather(1, rows[:, :, None].expand(-1, -1, x.shape[2]))
