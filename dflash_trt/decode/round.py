"""One round: draft, verify, accept, commit. Its shapes are fixed, and it reads no value on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.decode.drafting import Proposer
from dflash_trt.ops.lookup import lookup
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.ops.tree.layout import Tree


@dataclass(frozen=True)
class Plan:
    """How many rows the target verifies, the anchor included, and where they come from. One row is plain decoding."""

    rows: int
    branching: bool = False
    lookup: bool = False  # whether the match's continuation is offered, which may run deeper than the drafter
    skips_drafter: bool = False

    @classmethod
    def looked_up(cls, rows: int) -> "Plan":
        return cls(rows, lookup=True, skips_drafter=True)

    @property
    def runs_drafter(self) -> bool:
        return self.rows > 1 and not self.skips_drafter

    def __str__(self) -> str:
        if not self.runs_drafter:
            return f"lookup:{self.rows}" if self.lookup else "plain"
        return f"{'tree' if self.branching else 'chain'}:{self.rows}{'+lookup' if self.lookup else ''}"


PLAIN = Plan(1)


def run_round(
    target: Verifier,
    drafter: Proposer | None,
    slots: Slots,
    span: Tensor,
    plan: Plan,
    needs: sampling.Needs,
    backend: Backend,
) -> Iterator[Tensor]:
    """Advance those of `slots` that are decoding, and yield the round's record (see `Outcome`).

    With a grammar it stops twice before that: to give the host the rows' tokens and parents, and for their masks.
    """
    phase = backend.phases
    depth = plan.rows - 1 if plan.lookup or not drafter else min(plan.rows - 1, drafter.settings.depth)

    with phase("draft"):
        if drafter and plan.runs_drafter:
            tree, draft_sum = _drafted(drafter, slots, span, plan, depth, needs, backend)
        elif plan.lookup:
            tree, draft_sum = (
                trees.chain_of(torch.cat([slots.anchor[:, None], lookup.continuation(slots, depth)], 1)),
                None,
            )
        else:
            tree, draft_sum = trees.chain_of(slots.anchor[:, None].expand(-1, target.min_rows)), None

    if needs.masks:
        yield torch.stack([tree.tokens, tree.parents], dim=1).float()

    with phase("verify"):
        logits, taps = target.step(tree, slots.length, span)
    if needs.masks:
        yield logits

    with phase("accept"):
        chosen, best = sampling.choose(logits, tree, slots, needs, backend.uses("sampling"))
        if plan.branching:
            path = trees.accept_tree(tree, chosen, depth + 1, backend.uses("tree"))
        else:
            path = trees.accept_chain(tree, chosen, depth + 1)
        tokens = path.take(chosen)
        if needs.masks:
            path.count = torch.minimum(path.count, path.take(slots.reached).cumprod(1).sum(1))
        path.count = slots.wanted(tokens, path.count)

    with phase("commit"):
        target.commit(slots.length, path)
        if drafter:
            drafter.queue_taps(path.take(taps), path.count, drafted=plan.runs_drafter)
        emit(slots, tokens, path.count, needs, backend)
        result = record(
            slots, path.count, draft_sum, tokens, path.take(best), path.take(logits) if needs.logprobs else None
        )
    yield result


def _drafted(
    drafter: Proposer, slots: Slots, span: Tensor, plan: Plan, depth: int, needs: sampling.Needs, backend: Backend
) -> tuple[Tree, Tensor]:
    """The step's rows, and the sum of the drafter's logits."""
    tree_rows = plan.rows if plan.branching else 2 if plan.lookup else None  # lookup needs probabilities in a chain too
    candidates, draft_sum = drafter.propose(slots, span, min(depth, drafter.settings.depth), tree_rows, needs.sampling)
    if plan.lookup:
        candidates = lookup.with_continuation(candidates, slots, depth, backend.uses("lookup"))
    if plan.branching:
        return trees.best_tree(slots.anchor, candidates, plan.rows, backend.uses("tree")), draft_sum
    return trees.best_chain(slots.anchor, candidates), draft_sum


def emit(slots: Slots, tokens: Tensor, count: Tensor, needs: sampling.Needs, backend: Backend) -> None:
    slots.emit(tokens, count, needs.penalties)
    if slots.keeps_history:
        lookup.note_tokens(slots, tokens, count, backend.uses("lookup"))


def record(
    slots: Slots, count: Tensor, draft_sum: Tensor | None, tokens: Tensor, best: Tensor, logits: Tensor | None
) -> Tensor:
    """[B, n, fields] in float32, which holds every token id exactly.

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
        """From a row of `sampling.log_probabilities`."""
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
        rows, logprobs = rows[: int(count)], []
        for row in rows:
            logprobs += [TokenLogprobs.read(row[6:])] if row[6:] else []
        finite = all(isfinite(row[4]) for row in rows)
        return cls(
            [int(row[5]) for row in rows], finite, isfinite(draft_sum), logprobs, (int(match_start), int(match_length))
        )
