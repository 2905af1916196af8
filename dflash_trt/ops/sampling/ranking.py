"""The largest of a vocabulary's logits, without torch's slow searches."""

import math

import torch
from torch import Tensor

from dflash_trt.base.device import is_gpu

NEGLIGIBLE = -60.0  # of a scaled logit: far beyond the noise's range of 19.5, and short of slow denormal numbers


def group_size(vocab_size: int) -> int:
    return math.gcd(vocab_size, 64 if vocab_size >= 4096 else 2)


def grouped(logits: Tensor) -> Tensor:
    """View [..., V] as [..., members, groups]. Token t is member t // groups of group t % groups."""
    return logits.unflatten(-1, (group_size(logits.shape[-1]), -1))


def members(table: Tensor, groups: Tensor) -> Tensor:
    """Give the members [..., members, k] of the groups [..., k] in table [..., members, groups]."""
    return table.gather(-1, groups[..., None, :].expand(*table.shape[:-1], -1))


def argmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give the largest logit of each row and its token, the lowest in a tie."""
    return logits.max(-1) if is_gpu(logits.device) else _max_on_host(logits)


def _max_on_host(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give each row's largest logit and its token by NumPy, whose search is vectorised where torch's is not."""
    table = logits.float().numpy()
    return torch.from_numpy(table.max(-1)), torch.from_numpy(table.argmax(-1))


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Give the k largest logits of each row, descending, and their tokens.

    A maximum over strided groups is vectorised on every device, which a search that tracks indices is
    not; the search then runs over few groups.
    """
    table = grouped(logits)
    count = table.shape[-1]
    groups = table.amax(-2).topk(min(k, count)).indices
    values, picks = members(table, groups).flatten(-2).topk(k)
    width = groups.shape[-1]
    return values, picks // width * count + groups.gather(-1, picks % width)
