"""The one small record that the host reads of a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.slots import Slots


def record(
    slots: Slots, count: Tensor, draft_sum: Tensor | None, tokens: Tensor, best: Tensor, logits: Tensor | None
) -> Tensor:
    """Pack a round's results as [B, n, fields] in float32, which holds every token id exactly.

    The sum of the drafts' logits [B] and the target's best logits [B, n] show the host any overflow.
    """
    header = (count, count if draft_sum is None else draft_sum, *slots.match.unbind(1))
    fields = torch.stack([*(part[:, None].expand_as(tokens) for part in header), best.float(), tokens], dim=-1)
    return fields if logits is None else torch.cat([fields, sampling.log_probabilities(logits, tokens)], dim=-1)


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest (token id, log-probability) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def read(cls, row: list[float]) -> "TokenLogprobs":
        """Read a row of `sampling.log_probabilities`."""
        half = len(row) // 2
        return cls(row[0], list(zip(map(int, row[1 + half :]), row[1 : 1 + half], strict=True)))


@dataclass
class Outcome:
    """One slot's part of a record, on the host."""

    tokens: list[int]
    finite: bool
    drafts_finite: bool
    logprobs: list[TokenLogprobs]
    match: tuple[int, int]  # as in `Slots`, for the next round

    @classmethod
    def read(cls, rows: list[list[float]]) -> "Outcome":
        count, draft_sum, match_start, match_length = rows[0][:4]
        rows = rows[: int(count)]
        tokens, finite = [int(row[5]) for row in rows], all(isfinite(row[4]) for row in rows)
        logprobs = [TokenLogprobs.read(row[6:]) for row in rows if row[6:]]
        return cls(tokens, finite, isfinite(draft_sum), logprobs, (int(match_start), int(match_length)))


@dataclass
class Pending:
    """The record of a step that has been launched, on its way to the host."""

    slots: Sequence[int]  # of the record's rows
    wait: Callable[[], Tensor]
    note_counts: Callable[[list[int]], None] = lambda counts: None  # is told how many tokens each slot has emitted

    def outcomes(self) -> dict[int, Outcome]:
        """Wait for the step, and give each slot's outcome."""
        outcomes = [Outcome.read(rows) for rows in self.wait().tolist()]
        self.note_counts([len(outcome.tokens) for outcome in outcomes])
        return dict(zip(self.slots, outcomes, strict=True))
