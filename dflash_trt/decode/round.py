"""One round: draft, verify, accept, commit. Its shapes are fixed, and it reads no value on the host."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.runner import Work
from dflash_trt.backends.verifier import Verifier
from dflash_trt.decode.drafting import Proposer, Wanted
from dflash_trt.decode.outcome import record
from dflash_trt.decode.plan import Plan
from dflash_trt.ops.lookup import lookup
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.ops.tree.layout import Path, Tree

# Given a step's rows before the target has them, it gives a function that sets their masks.
AskForMasks = Callable[[Tree], Callable[[], None]]


@dataclass
class Round:
    """One round of a plan. Each stage is its own CUDA graph, so one capture of the models serves all sampling."""

    backend: Backend
    target: Verifier
    drafter: Proposer | None
    slots: Slots
    plan: Plan
    features: sampling.SamplingFeatures

    def run(self, span: Tensor, ask_for_masks: AskForMasks | None) -> Tensor:
        """Advance the slots that are decoding, and give the round's record (see `Outcome`)."""
        plan, slots, phase = self.plan, self.slots, self.backend.phases
        with phase("draft"):
            block: Sequence[Tensor] = ()
            if (drafter := self.drafter) and plan.runs_drafter:
                block = self._stage("drafter", len(span), lambda: [drafter.draft(slots, span)])
            is_noisy = self.features.sampling and plan.runs_drafter
            runs_again = bool(block and drafter and drafter.takes_several_passes)
            laid_out = self._stage(
                "layout", (plan, is_noisy, len(span) * runs_again), partial(self._lay_out, span, *block)
            )
            tree, draft_sum = Tree(*laid_out[:4]), laid_out[4:]

        set_masks = ask_for_masks and ask_for_masks(tree)
        with phase("verify"):
            shape = (tree.tokens.shape[1], len(span))
            step = partial(self.target.step, tree, slots.length, span, slots.placement)
            hidden, taps = step() if self.target.is_sharded else self._stage("target", shape, step)
        if set_masks:  # a GPU verifies meanwhile
            set_masks()
        accept = partial(self._accept, tree, hidden, taps, *draft_sum)
        result, *path = self._stage("accept", (plan, self.features), accept)
        if path:
            with phase("commit"):
                self.target.commit(slots.length - path[0], Path(path[0], result.shape[1], *path[1:]))
        return result

    def _stage(self, name: str, key: Hashable, work: Work) -> Sequence[Tensor]:
        return self.backend.stage(self.target, name, (key, len(self.slots.length)), work)

    @property
    def most_tokens(self) -> int:
        """Give the most tokens that a slot can emit."""
        return self._depth + 1

    @property
    def _depth(self) -> int:
        """Give the most drafts that can be accepted."""
        if self.plan.lookup or not self.drafter:
            return self.plan.rows - 1
        return min(self.plan.rows - 1, self.drafter.settings.depth)

    def _lay_out(self, span: Tensor, block: Tensor | None = None) -> list[Tensor]:
        """Give the fields of the step's `Tree`, and then the sum of the drafter's logits if it has run."""
        plan, slots, anchor = self.plan, self.slots, self.slots.anchor[:, None]
        if self.drafter is None or block is None:
            tokens = anchor.expand(-1, self.target.min_rows)
            if plan.lookup:
                tokens = torch.cat([anchor, lookup.continuation(slots, self._depth)], dim=1)
            return list(vars(trees.chain_of(tokens)).values())

        tree_rows = plan.rows if plan.branching else 2 if plan.lookup else None  # lookup always needs probabilities
        wanted = Wanted(min(self._depth, self.drafter.settings.depth), tree_rows, self.features.sampling)
        candidates, draft_sum = self.drafter.propose(slots, block, wanted, span)
        if plan.lookup:
            candidates = lookup.with_continuation(candidates, slots, self._depth, self.backend.uses("lookup"))
        if plan.branching:
            tree = trees.best_tree(slots.anchor, candidates, plan.rows, self.backend.uses("tree"))
        else:
            tree = trees.best_chain(slots.anchor, candidates)
        return [*vars(tree).values(), draft_sum]

    def _accept(self, tree: Tree, hidden: Tensor, taps: Tensor, draft_sum: Tensor | None = None) -> list[Tensor]:
        """Accept and commit, and give the record. A sharded target commits later, so the path's tensors then follow."""
        backend, slots, features = self.backend, self.slots, self.features
        with backend.phases("verify"):
            logits = self.target.logits(hidden)

        with backend.phases("accept"):
            chosen, best = sampling.choose(logits, tree, slots, features, backend.uses("sampling"))
            if self.plan.branching:
                path = trees.accept_tree(tree, chosen, self.most_tokens, backend.uses("tree"))
            else:
                path = trees.accept_chain(tree, chosen, self.most_tokens)
            tokens = path.take(chosen)
            if features.masks:
                path.count = torch.minimum(path.count, path.take(slots.reached).cumprod(1).sum(1))
            path.count = slots.wanted(tokens, path.count)

        with backend.phases("commit"):
            if not self.target.is_sharded:
                self.target.commit(slots.length, path)
            if self.drafter:
                self.drafter.queue_taps(taps, tree.tokens, path, drafted=self.plan.runs_drafter)
            emit(slots, tokens, path.count, features, backend)
            scored = path.take(logits) if features.logprobs else None
            result = record(slots, path.count, draft_sum, tokens, path.take(best), scored)
            return [result, *path.tensors] if self.target.is_sharded else [result]


def emit(slots: Slots, tokens: Tensor, count: Tensor, features: sampling.SamplingFeatures, backend: Backend) -> None:
    slots.emit(tokens, count, features.penalties)
    if slots.keeps_history:
        lookup.note_tokens(slots, tokens, count, backend.uses("lookup"))
