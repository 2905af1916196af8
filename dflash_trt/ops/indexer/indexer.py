"""The indexer in torch. Each row scores the whole groups of positions on its own path, and takes the best.

A row's columns are first the G committed groups, and then the S rows of the step, each for the group that it would end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.attention.attention import Rows, normed_and_rotated
from dflash_trt.ops.launch import kernels_of
from dflash_trt.ops.tree.layout import Lineage, take_recent


@dataclass(frozen=True)
class IndexerSpec:
    ratio: int  # positions in a group
    groups: int  # that each row chooses
    epsilon: float

    @property
    def chosen_rows(self) -> int:
        """The chosen groups' rows, and those of the group that is not whole yet."""
        return (self.groups + 1) * self.ratio - 1


@dataclass(eq=False)
class Paths:
    """What all of a step's indexers know about its rows."""

    spec: IndexerSpec
    position: Tensor  # [B]
    lineage: Lineage

    def __post_init__(self) -> None:
        self.positions = self.position[:, None] + self.lineage.depth  # [B, S]
        self.group_rows = self.lineage.rows_back(self.spec.ratio)  # [B, S, ratio]


def group_keys(paths: Paths, history: Tensor, raw: Rows, fused: bool) -> Tensor:
    """Give the key [B, S, d] of the group that each row would end, from raw keys [B, S, 1, d] and their history."""
    if fused:
        return kernels_of("indexer").group_keys(paths, history, raw)
    mean = take_recent(history, raw.heads[:, :, 0], paths.group_rows).float().mean(2, keepdim=True)
    averaged = Rows(mean.to(history.dtype), raw.cos, raw.sin, raw.norm_weight)
    return normed_and_rotated(averaged, paths.spec.epsilon)[:, :, 0]


def scores(paths: Paths, queries: Rows, stored: Tensor, new: Tensor, fused: bool) -> Tensor:
    """Score the stored keys [B, G, d] and the step's new ones [B, S, d], as float32 [B, S, G + S].

    A group that a row cannot take gets minus infinity. Scores often tie at zero, where the earlier group is to win
    whatever its column, so those become negative.
    """
    if fused:
        return kernels_of("indexer").scores(paths, queries, stored, new)
    ratio, keys = paths.spec.ratio, torch.cat([stored, new], dim=1).float().mT
    heads = normed_and_rotated(queries, paths.spec.epsilon).float()
    total = (heads[:, :, 0] @ keys).relu()
    for head in range(1, heads.shape[2]):  # one at a time, since all of a long prompt's would take a gigabyte
        total = total + (heads[:, :, head] @ keys).relu()

    numbers = torch.arange(stored.shape[1], device=stored.device)
    is_committed = ((numbers + 1) * ratio <= paths.position[:, None])[:, None].expand(-1, new.shape[1], -1)
    is_ended = paths.lineage.ancestors & (paths.positions.fmod(ratio) == ratio - 1)[:, None]
    total = torch.where(total > 0, total, -1 - _groups_of_columns(paths, stored.shape[1]).float()[:, None])
    return torch.where(torch.cat([is_committed, is_ended], dim=2), total, -torch.inf)


def chosen_rows(paths: Paths, best: Tensor, columns: Tensor, stored_groups: int, fused: bool) -> Tensor:
    """Turn each row's best scores and their columns [B, S, groups] into rows of the cache, int32 [B, S, n], or -1."""
    if fused:
        return kernels_of("indexer").chosen_rows(paths, best, columns, stored_groups)
    ratio, position, own = paths.spec.ratio, paths.position[:, None, None], paths.positions[:, :, None]
    offsets = torch.arange(ratio, device=best.device)
    groups = _groups_of_columns(paths, stored_groups).gather(1, columns.flatten(1)).view_as(columns)
    groups = torch.where(best > -torch.inf, groups, -1)
    unfinished = _whole(own + 1, ratio) * ratio + offsets[:-1]
    positions = torch.cat([(groups[..., None] * ratio + offsets).flatten(2), unfinished], dim=2)
    rows = position + paths.lineage.rows_at(torch.minimum(positions, own) - position)
    return torch.where((positions >= 0) & (positions <= own), rows, -1).int()


def _groups_of_columns(paths: Paths, stored_groups: int) -> Tensor:
    """Give the group [B, G + S] that each column stands for."""
    numbers = torch.arange(stored_groups, device=paths.position.device).expand(paths.position.shape[0], -1)
    return torch.cat([numbers, _whole(paths.positions, paths.spec.ratio)], dim=1)


def _whole(positions: Tensor, ratio: int) -> Tensor:
    """Divide numbers that are not negative, in the form that exports as one operator."""
    return positions.div(ratio, rounding_mode="trunc")
