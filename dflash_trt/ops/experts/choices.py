"""The experts that each row has chosen, sorted by expert once for both of a layer's products."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dflash_trt.ops.experts.launches import LIST, StackSpec


@dataclass(frozen=True)
class Choices:
    """A pair is a row with one of its experts. Pairs are numbered row by row."""

    chosen: Tensor  # [N, k]
    experts: int
    listed: tuple[Tensor, Tensor] | None = None  # the `lists`, if choosing has made them already

    @cached_property
    def lists(self) -> tuple[Tensor, Tensor]:
        """List each expert's pairs at the start of its row of [experts, pairs] and count them, for our kernel."""
        spec = StackSpec(self.experts, chosen=self.chosen.shape[1])
        lists, counts = self.listed or LIST(spec, choices=self.chosen.contiguous())
        return lists, counts

    @cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """Sort the pairs by expert for a library, and give where each expert's begin, [experts + 1]."""
        in_order, pairs = self.chosen.flatten().sort()
        return pairs, torch.searchsorted(in_order, torch.arange(self.experts + 1, device=pairs.device))
