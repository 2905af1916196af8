"""Many requests at once, each replaced as it ends, through the real scheduler."""

import random
import time
from dataclasses import dataclass
from typing import Any

import torch

from dflash_trt.base.options import Options
from dflash_trt.bench.floors import prompt_floor, random_models, report_of, round_floor
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.decode.plan import Plan
from dflash_trt.decode.warm_up import warm_up
from dflash_trt.policy.choice import Fixed
from dflash_trt.runtime.answer import Answer, Update
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.sequence import Sequence

USUAL_ACCEPTANCE = 6.5  # tokens a round, which is assumed for a trained drafter


@dataclass(frozen=True)
class Traffic:
    requests: int = 32
    prompt_tokens: int = 200
    answer_tokens: int = 62  # one a round with random weights, so as many rounds as 400 tokens usually take


class Crowd:
    """Clients that each send another request as soon as theirs has ended."""

    def __init__(self, scheduler: Scheduler, traffic: Traffic) -> None:
        self._scheduler, self._traffic, self._rng = scheduler, traffic, random.Random(0)
        self._ended: list[Update | Exception] = []
        self.arrivals = 0
        for place in range(traffic.requests):  # at first with different lengths, so that they end one by one
            self._send(1 + traffic.answer_tokens * (place + 1) // traffic.requests)

    def run(self, rounds: int) -> None:
        for _ in range(rounds):
            self._scheduler.step()
            while self._ended:
                if isinstance(ended := self._ended.pop(), Exception):
                    raise ended
                self._send(self._traffic.answer_tokens)

    def _send(self, limit: int) -> None:
        def receive(update: Update | Exception) -> None:
            if isinstance(update, Exception) or update.result:
                self._ended.append(update)

        vocabulary = range(self._scheduler.decoder.backend.manifest.target.vocab_size)
        prompt = self._rng.choices(vocabulary, k=self._traffic.prompt_tokens)
        answer = Answer(prompt, Options(), limit, frozenset(), lambda ids: "x" * len(ids), receive)
        self._scheduler.submit([Sequence(answer, object())])
        self.arrivals += 1


def crowd_times(manifest: Manifest, device: torch.device, traffic: Traffic) -> dict[str, Any]:
    """Time a round of chains among so many requests, with its share of the arrivals' prompts."""
    length, plan = traffic.prompt_tokens + traffic.answer_tokens + 1, Plan(manifest.depth + 1)
    limits = Limits.from_args(manifest.target, LimitArgs(2 * length, traffic.requests)).on_gpu()
    models, rounds = random_models(manifest, limits, device), 2 * traffic.answer_tokens
    with models.backend.active():
        decoder, policy = models.decoder(), Fixed(plan)
        warm_up(decoder, policy.plans, limits.max_model_len, serving=True)
        crowd = Crowd(Scheduler(decoder, policy, Reuse(), traffic.requests), traffic)
        crowd.run(traffic.answer_tokens)
        before, started = crowd.arrivals, time.perf_counter()
        crowd.run(rounds)
        seconds, arrivals = (time.perf_counter() - started) / rounds, (crowd.arrivals - before) / rounds
        floor = round_floor(models.backend, plan, traffic.requests, length)
        floor += arrivals * prompt_floor(models.backend, traffic.prompt_tokens)
    name = f"a round of {plan} for {traffic.requests} requests, with {arrivals:.2f} arrivals"
    throughput = {"tokens_a_second": traffic.requests * USUAL_ACCEPTANCE / seconds, "tokens_a_round": USUAL_ACCEPTANCE}
    return report_of(models.backend, [(name, seconds, floor)]) | {"throughput": throughput}
