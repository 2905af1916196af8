"""The largest of a vocabulary's logits, without torch's slow searches."""

import math

import torch
from torch import Tensor


def grouped(logits: Tensor) -> Tensor:
    """View [..., V] as [..., members, groups]. Token t is member t // groups of group t % groups."""
    vocab_size = logits.shape[-1]
    return logits.unflatten(-1, (math.gcd(vocab_size, 64 if vocab_size >= 4096 else 2), -1))


def members(table: Tensor, groups: Tensor) -> Tensor:
    """The columns groups [..., k] of table [..., members, groups] -> [..., members, k]."""
    return table.gather(-1, groups[..., None, :].expand(*table.shape[:-1], -1))


def argmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logit of each row and its token, the lowest in a tie."""
    best, tokens = _max_on_host(logits) if logits.device.type == "cpu" else logits.max(-1)
    return best, tokens


def _max_on_host(logits: Tensor) -> tuple[Tensor, Tensor]:
    """NumPy's search is vectorised, and torch's is not."""
    table = logits.float().numpy()
    return torch.from_numpy(table.max(-1)), torch.from_numpy(table.argmax(-1))


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest logits of each row, descending, and their tokens.

    A maximum over strided groups is vectorised on every device, which a search that tracks indices is
    not; the search then runs over few groups.
    """
    table = grouped(logits)
    count = table.shape[-1]
    groups = table.amax(-2).topk(min(k, count)).indices
    values, picks = members(table, groups).flatten(-2).topk(k)
    width = groups.shape[-1]
    return values, picks // width * count + groups.gather(-1, picks % width)
