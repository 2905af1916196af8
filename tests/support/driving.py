"""Driving the scheduler step by step on the test's own thread, and drafters that follow a script."""

import torch

from dflash_trt.base.options import Options
from dflash_trt.cache.holdings import whole_blocks
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.tree.trees import Candidates
from dflash_trt.policy.choice import Fixed
from dflash_trt.runtime.answer import Answer
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.text.pictures import tiles_of


class Driver:
    def __init__(self, models, plan=None, policy=None, prefix_caching=True, host_bytes=0, listener=None):
        self.models, self.decoder = (
            models,
            models.decoder(lookup=any(each.lookup for each in (policy.plans if policy else [plan or PLAIN]))),
        )
        plan = plan or Plan(self.decoder.drafter.settings.depth + 1 if self.decoder.drafter else 1)
        reuse = Reuse(prefix_caching, host_bytes, listener)
        self.scheduler = Scheduler(self.decoder, policy or Fixed(plan), reuse, max_queued=10_000)

    def submit_together(self, prompts, limit=24, stop_ids=(), **options):
        """Gives the sequences. The `sent` of each collects what its caller is told."""
        sequences, call = [], object()
        for prompt in prompts:
            sent = []
            answer = Answer(
                prompt, Options(**options), limit, frozenset(stop_ids), self.models.tokenizer.decode, sent.append
            )
            sequences.append(Sequence(answer, call, tiles=tiles_of(prompt)))
            sequences[-1].sent = sent
        self.scheduler.submit(sequences)
        return sequences

    def submit(self, prompt_ids, limit=24, stop_ids=(), **options):
        return self.submit_together([prompt_ids], limit, stop_ids, **options)[0]

    def step(self, count=1):
        with self.models.backend.active():
            for _ in range(count):
                self.scheduler.step()

    def finish(self, sequence):
        while self.scheduler.has_work:
            self.step()
        last = sequence.sent[-1]
        return last if isinstance(last, Exception) else last.result

    def answer(self, prompt_ids, **options):
        return self.finish(self.submit(prompt_ids, **options))


class Cycling:
    """A policy that goes through the given plans."""

    def __init__(self, plans):
        self.plans, self.count = plans, -1

    def choose(self, batch):
        self.count += 1
        return self.plans[self.count % len(self.plans)]

    def observe(self, batch, plan, emitted, seconds):
        pass


def script_drafter(drafter, sequence, right, wrong=None):
    """Make the first `right` drafts of every round follow `sequence`, and the next one not."""
    truth, real = torch.tensor(sequence + [0] * 200), drafter.propose

    def propose(slots, hidden, wanted, span):
        (_, total), depth = real(slots, hidden, wanted, span), wanted.depth
        tokens = truth[slots.length[:, None] + torch.arange(1, depth + 1)]
        if right < depth:
            tokens[:, right] = (tokens[:, right] + 1) % 256 if wrong is None else wrong
        return Candidates(tokens[:, :, None], torch.zeros(*tokens.shape, 1, 1)), total

    drafter.propose = propose


def record_drafts(drafter):
    """Gives a list that collects each round's draft logits for slot 0, with the anchor's position."""
    seen, real = [], drafter.propose

    def propose(slots, hidden, *others):
        seen.append((int(slots.length[0]), drafter.logits(hidden)[0].cpu().clone()))
        return real(slots, hidden, *others)

    drafter.propose = propose
    return seen


def record_prefills(driver):
    """Gives a list that collects, for every prefill step, the sizes of its chunks."""
    steps, real = [], driver.decoder.prefill

    def prefill(chunks):
        steps.append([len(chunks[slot].tokens) for slot in sorted(chunks)])
        return real(chunks)

    driver.decoder.prefill = prefill
    return steps


def target_results(models, tokens):
    """The logits [V] after some tokens, and all their taps [S, n * H]."""
    decoder, device = models.decoder(), models.backend.device
    position, count = torch.tensor([[0], [len(tokens)]], device=device)
    with models.backend.active():
        tokens = torch.as_tensor(tokens, device=device)[None]
        logits, taps = decoder.target.prefill(slice(1), tokens, position, count, decoder.span_for(128), True)
        return logits[0].to("cpu", copy=True), taps[0].to("cpu", copy=True)


def state_of(model, slot):
    """One slot of every tensor in the state of a decoder's target or drafter."""
    return model.state.tensors(slice(slot, slot + 1))


def same_answer(a, b):
    return (a.token_ids, a.rounds) == (b.token_ids, b.rounds)


def assert_is_the_targets(oracle, result):
    """`oracle` is Transformers' model, and the result has log-probabilities."""
    logits = oracle(torch.tensor([result.prompt_ids + result.token_ids[:-1]]), use_cache=False).logits[0]
    expected = logits[len(result.prompt_ids) - 1 :].log_softmax(-1).max(-1)
    assert result.token_ids == expected.indices.tolist()
    found = torch.tensor([entry.logprob for entry in result.logprobs])
    torch.testing.assert_close(found, expected.values, atol=1e-3, rtol=0)


def assert_the_next_turn_continues(models, oracle, prompt, more, end):
    """An answer ends inside a block, by its "limit" or a "stop token". The next prompt adds `more` to it."""
    whole = Driver(models).answer(prompt, limit=400).token_ids
    # Rounds give a block each. Only an answer that is far past the last saved point is continued from its end.
    block = models.backend.manifest.depth + 1
    size = next(n for n in range(100, 400) if whole[n - 1] not in whole[: n - 1] and (n - 1) % block)
    driver = Driver(models)
    script_drafter(driver.decoder.drafter, prompt + whole, right=block)
    first = driver.answer(
        prompt, **({"limit": size} if end == "limit" else {"limit": 400, "stop_ids": [whole[size - 1]]})
    )
    assert first.rounds[-1] == (size - 1) % block
    steps = record_prefills(driver)
    second = driver.answer(prompt + first.token_ids + more, logprobs=0)
    assert steps == [[1 + len(more)]] and second.cached_tokens == whole_blocks(len(prompt) + size - 1)
    assert_is_the_targets(oracle, second)
