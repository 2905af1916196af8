"""Driving the scheduler step by step on the test's own thread, and drafters that follow a script."""

import torch

from dflash_trt.decode.policy import Fixed
from dflash_trt.decode.round import Plan
from dflash_trt.decode.trees import Candidates
from dflash_trt.options import Options
from dflash_trt.runtime.request import Request
from dflash_trt.runtime.scheduler import Scheduler


class Driver:
    def __init__(self, models, plan=None, policy=None, prefix_caching=True):
        self.models, self.decoder = models, models.decoder()
        plan = plan or Plan(self.decoder.drafter.settings.depth + 1)
        self.scheduler = Scheduler(self.decoder, policy or Fixed(plan), prefix_caching)

    def submit(self, prompt_ids, limit=24, stop_ids=(), **options):
        """Gives the request, whose `sent` collects what it is told."""
        sent = []
        request = Request(
            prompt_ids, Options(**options), limit, frozenset(stop_ids), self.models.tokenizer, sent.append
        )
        request.sent = sent
        self.scheduler.waiting.append(request)
        return request

    def step(self, count=1):
        with self.models.backend.active():
            for _ in range(count):
                self.scheduler.step()

    def finish(self, request):
        while self.scheduler.has_work:
            self.step()
        last = request.sent[-1]
        return last if isinstance(last, Exception) else last.result

    def answer(self, prompt_ids, **options):
        return self.finish(self.submit(prompt_ids, **options))


def script_drafter(drafter, sequence, right, wrong=None):
    """Make the first `right` drafts of every round follow `sequence`, and the next one not."""
    truth, real = torch.tensor(sequence + [0] * 200), drafter.propose

    def propose(state, span, depth, tree_rows, sampled):
        _, total = real(state, span, depth, tree_rows, sampled)
        tokens = truth[state.length[:, None] + torch.arange(1, depth + 1)]
        if right < depth:
            tokens[:, right] = (tokens[:, right] + 1) % 256 if wrong is None else wrong
        return Candidates(tokens[:, :, None], torch.zeros(*tokens.shape, 1, 1)), total

    drafter.propose = propose


def record_drafts(drafter):
    """Gives a list that collects each round's draft logits for slot 0, with the anchor's position."""
    seen, real = [], drafter.logits

    def logits(state, span, depth):
        hidden, found = real(state, span, depth)
        seen.append((int(state.length[0]), found[0].cpu().clone()))
        return hidden, found

    drafter.logits = logits
    return seen


def same_answer(a, b):
    return (a.token_ids, a.rounds) == (b.token_ids, b.rounds)
