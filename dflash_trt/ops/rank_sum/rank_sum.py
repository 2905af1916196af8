"""The sum of what all ranks have computed, each from its share of a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class RankSum(nn.Module):
    add_up: Callable[[Tensor], Tensor]  # in place. The torch backend gives it

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        if self.ranks == 1:
            return x
        if torch.onnx.is_in_onnx_export():
            attributes: dict[str, Any] = {"ranks": self.ranks}
            return torch.onnx.ops.symbolic("dflash::RankSum", [x], attributes, dtype=x.dtype, shape=x.shape, version=1)
        return self.add_up(x.contiguous())

    def both(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        """Two sums in one exchange."""
        if self.ranks == 1:
            return first, second
        return self(torch.cat([first, second], dim=-1)).split([first.shape[-1]] * 2, dim=-1)
