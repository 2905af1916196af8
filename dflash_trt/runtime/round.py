"""One round: draft, verify, accept, commit. Its shapes are fixed, and it reads no value on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.models.ops import take_rows
from dflash_trt.runtime import sampling, trees
from dflash_trt.runtime.drafting import Proposer
from dflash_trt.runtime.phases import Phases
from dflash_trt.runtime.state import State
from dflash_trt.runtime.targets import Verifier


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
    state: State,
    span: Tensor,
    plan: Plan,
    needs: sampling.Needs,
    phase: Phases,
) -> Tensor:
    """Advance the active slots of `state`, and give the round's record (see `Outcome`)."""
    depth = min(plan.rows - 1, drafter.settings.depth) if drafter else 0
    drafts_finite = torch.ones_like(state.active, dtype=torch.bool)
    with phase("draft"):
        if drafter and depth:
            wanted = plan.rows - 1 if plan.branching else 1
            candidates, drafts_finite = drafter.propose(state, span, depth, wanted, needs.sampling)
            state.pending_count.zero_()
            if plan.branching:
                tree = trees.best_tree(state.anchor, candidates, plan.rows)
            else:
                tree = trees.best_chain(state.anchor, candidates)
        else:
            tree = trees.chain_of(state.anchor[:, None].expand(-1, target.min_rows))

    with phase("verify"):
        logits, taps = target.step(tree, state.length, span)

    with phase("accept"):
        chosen, finite = sampling.choose(logits, tree, state.length[:, None] + tree.depth + 1, state, needs)
        path, count = trees.accept(tree, chosen, depth + 1, plan.branching)
        tokens, count = chosen.gather(1, path), count * state.active

    with phase("commit"):
        if plan.branching:
            target.commit(state.length, path)
        if drafter:
            rows = state.pending_count[:, None] + torch.arange(depth + 1, device=span.device)
            state.pending.scatter_(1, rows[:, :, None].expand(-1, -1, taps.shape[2]), take_rows(taps, path))
            state.pending_count.add_(count)
        state.length.add_(count)
        emitted = emit(state, tokens, count, needs)
        is_finite = (finite.gather(1, path) | ~emitted).all(1)
        return record(count, is_finite, drafts_finite, tokens, take_rows(logits, path) if needs.logprobs else None)


def emit(state: State, tokens: Tensor, count: Tensor, needs: sampling.Needs) -> Tensor:
    """Take the first count [B] of tokens [B, n] as generated, and give their mask [B, n]."""
    emitted = torch.arange(tokens.shape[1], device=tokens.device) < count[:, None]
    newest = tokens.gather(1, (count[:, None] - 1).clamp(min=0))[:, 0]
    state.anchor.copy_(torch.where(count > 0, newest, state.anchor))
    if needs.penalties:
        state.counts.scatter_add_(1, tokens, emitted.float())
    return emitted


def record(count: Tensor, finite: Tensor, drafts_finite: Tensor, tokens: Tensor, logits: Tensor | None) -> Tensor:
    """[B, n, fields] in float32, which holds every token id exactly."""
    header = [part[:, None].expand_as(tokens) for part in (count, finite, drafts_finite)]
    fields = torch.stack([*header, tokens], dim=-1).float()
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
        count, finite, drafts_finite = rows[0][:3]
        rows, logprobs = rows[: int(count)], []
        for row in rows:
            if top := row[5:]:
                half = len(top) // 2
                logprobs.append(TokenLogprobs(row[4], list(zip(map(int, top[half:]), top[:half], strict=True))))
        return cls([int(row[3]) for row in rows], bool(finite), bool(drafts_finite), logprobs)
