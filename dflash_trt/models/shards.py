"""Dividing a target among ranks. A rank's shard is a narrower model of the same family, whose results add up."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dflash_trt.base.errors import SettingError
from dflash_trt.models.layers.weighted import owned_weights


@dataclass(frozen=True)
class Divider:
    ranks: int

    def evenly(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise SettingError(f"{self.ranks} ranks cannot share its {size} {what}")
        return size // self.ranks

    def or_copied(self, heads: int, what: str) -> int:
        """Give the number of heads on each rank. With more ranks than heads, neighbours each hold a copy of one."""
        return 1 if self.ranks % heads == 0 else self.evenly(heads, what)


@dataclass(frozen=True)
class Cut:
    """A rank's part of one weight."""

    axis: int
    places: slice | Tensor
    is_zero: bool = False  # a bias that is added to a sum counts only on the first rank

    def of(self, weight: Tensor) -> Tensor:
        return (
            torch.zeros_like(weight) if self.is_zero else weight[(*[slice(None)] * self.axis, self.places)].contiguous()
        )


def cuts(whole: nn.Module, shard: nn.Module, rank: int, ranks: int) -> dict[str, Cut]:
    """Give the cut of each weight that a rank does not hold as it is, along the axis on which the shapes differ."""
    found: dict[str, Cut] = {}
    for (name, full, owner), (_, cut, cut_owner) in zip(owned_weights(whole), owned_weights(shard), strict=True):
        if (axis := next((axis for axis in range(full.dim()) if full.shape[axis] != cut.shape[axis]), None)) is None:
            matrix = found.get(name.removesuffix("bias") + "weight")
            found |= {name: Cut(0, slice(None), is_zero=True)} if matrix and matrix.axis == 1 and rank else {}
            continue
        sections, parts, start = (owner.sections(full.shape[axis]), cut_owner.sections(cut.shape[axis])), [], 0
        for size, part in zip(*sections, strict=True):
            first = start + rank * size // ranks // part * part
            parts.append(torch.arange(first, first + part))
            start += size
        found[name] = Cut(axis, torch.cat(parts) if len(parts) > 1 else slice(first, first + part))
    return found
