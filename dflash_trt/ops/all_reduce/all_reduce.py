"""The sum of what all ranks have computed, each from its shard of a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class AllReduce(nn.Module):
    all_reduce: Callable[[Tensor], Tensor]  # in place. The torch backend gives it

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        if self.ranks == 1:
            return x
        if torch.onnx.is_in_onnx_export():
            attributes: dict[str, Any] = {"ranks": self.ranks}
            return torch.onnx.ops.symbolic(
                "dflash::AllReduce", [x], attributes, dtype=x.dtype, shape=x.shape, version=1
            )
        return self.all_reduce(x.contiguous())

    def both(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        """Sum two tensors over the ranks in one exchange."""
        if self.ranks == 1:
            return first, second
        return self(torch.cat([first, second], dim=-1)).split([first.shape[-1]] * 2, dim=-1)
