"""One round: draft, verify, accept, commit. Its shapes are fixed, and it reads no value on the host."""

from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.decode import sampling, trees
from dflash_trt.decode.drafting import Proposer
from dflash_trt.decode.slots import Slots


@dataclass(frozen=True)
class Plan:
    """How many rows the target verifies, the anchor included. One row is plain decoding."""

    rows: int
    branching: bool = False

    def __str__(self) -> str:
        return "plain" if self.rows == 1 else f"{'tree' if self.branching else 'chain'}:{self.rows}"


PLAIN = Plan(1)


def run_round(
    target: Verifier,
    drafter: Proposer | None,
    slots: Slots,
    span: Tensor,
    plan: Plan,
    needs: sampling.Needs,
    backend: Backend,
) -> Tensor:
    """Advance those of `slots` that are decoding, and give the round's record (see `Outcome`)."""
    phase, fused_trees = backend.phases, backend.uses("tree")
    depth = min(plan.rows - 1, drafter.settings.depth) if drafter else 0
    with phase("draft"):
        if drafter and depth:
            tree_rows = plan.rows if plan.branching else None
            candidates, draft_sum = drafter.propose(slots, span, depth, tree_rows, needs.sampling)
            if plan.branching:
                tree = trees.best_tree(slots.anchor, candidates, plan.rows, fused_trees)
            else:
                tree = trees.best_chain(slots.anchor, candidates)
        else:
            tree, draft_sum = trees.chain_of(slots.anchor[:, None].expand(-1, target.min_rows)), None

    with phase("verify"):
        logits, taps = target.step(tree, slots.length, span)

    with phase("accept"):
        chosen, best = sampling.choose(logits, tree, slots, needs, backend.uses("sampling"))
        if plan.branching:
            path = trees.accept_tree(tree, chosen, depth + 1, fused_trees)
        else:
            path = trees.accept_chain(tree, chosen, depth + 1)
        tokens = path.take(chosen)
        path.count = slots.wanted(tokens, path.count)

    with phase("commit"):
        target.commit(slots.length, path)
        if drafter:
            drafter.queue_taps(path.take(taps), path.count, drafted=depth > 0)
        slots.emit(tokens, path.count, needs.penalties)
        return record(path.count, draft_sum, tokens, path.take(best), path.take(logits) if needs.logprobs else None)


def record(count: Tensor, draft_sum: Tensor | None, tokens: Tensor, best: Tensor, logits: Tensor | None) -> Tensor:
    """[B, n, fields] in float32, which holds every token id exactly.

    The sum of the drafts' logits [B] and the target's best logits [B, n] show the host any overflow.
    """
    header = [part[:, None].expand_as(tokens) for part in (count, count if draft_sum is None else draft_sum)]
    fields = torch.stack([*header, best.float(), tokens], dim=-1)
    return fields if logits is None else torch.cat([fields, sampling.log_probabilities(logits, tokens)], dim=-1)


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest (token id, log-probability) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Outcome:
    """One slot's part of a record, on the host."""

    tokens: list[int]
    finite: bool
    drafts_finite: bool
    logprobs: list[TokenLogprobs]

    @classmethod
    def read(cls, rows: list[list[float]]) -> "Outcome":
        count, draft_sum = rows[0][:2]
        rows, logprobs = rows[: int(count)], []
        for row in rows:
            if top := row[5:]:
                half = len(top) // 2
                logprobs.append(TokenLogprobs(row[4], list(zip(map(int, top[half:]), top[:half], strict=True))))
        finite = all(isfinite(row[2]) for row in rows)
        return cls([int(row[3]) for row in rows], finite, isfinite(draft_sum), logprobs)
