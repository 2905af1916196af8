"""What each kind of round costs on this device: measured once and kept in a cache, then corrected by real rounds."""

import math
import time
from statistics import fmean
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from dflash_trt.base.device import device_identity
from dflash_trt.base.machine import processor_name
from dflash_trt.base.memo import Memo
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import SamplingFeatures

SHORT, LONG = 128, 2048
LONG_ON_A_GPU = 32768  # at 2,048 tokens, attention would be lost in the noise there
REPEATS = (3, 2)  # for one slot, and for batches, which take long. Real rounds correct the result
DRIFT_RATE = 0.3
LARGEST_ERROR = 0.25  # a round that is slower than this was probably interrupted
MOST_COMPARISONS = 20
LARGEST_RATIO = 1e6  # of a real round to the table, either way. A coarse clock can even show no time at all

Seconds = Annotated[float, Field(ge=1e-9, le=1e6)]


class Costs(Record):
    """Seconds a round, by plan, batch and context length. A plan too slow to matter is left out."""

    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    seconds: dict[str, tuple[tuple[Seconds, Seconds], ...]]  # [plan][batch][length], for the first batches

    def of(self, plan: Plan, batch: int, length: int) -> float:
        """Estimate a round's seconds, linearly in the length and between the batches measured."""
        table = self.seconds.get(str(plan), ())
        if not table or batch > self.batches[len(table) - 1]:
            return np.inf
        short, long = self.lengths
        share = max(0, length - short) / max(1, long - short)
        costs = [near + max(0, far - near) * share for near, far in table]
        return float(np.interp(batch, self.batches[: len(table)], costs))


class Corrections:
    """How real rounds of one kind of batch differ from the table, which knows nothing of sampling or real routing.

    Each error, as a logarithm, is a plan's own plus a drift that all plans share, such as that of a busy machine.
    Only the first round after a change of plan can tell the two apart.
    """

    def __init__(self, plans: int) -> None:
        self._errors, self._drift, self._last_plan = np.zeros(plans), 0.0, -1
        self.comparisons = np.zeros(plans)  # how often each plan has been held against another, of late

    @property
    def factors(self) -> np.ndarray:
        return np.exp(self._errors)

    def add(self, plan: int, ratio: float) -> None:
        """Learn from a round that took `ratio` times as long as the table says."""
        error = math.log(min(max(ratio, 1 / LARGEST_RATIO), LARGEST_RATIO)) - self._errors[plan] - self._drift
        if self._last_plan < 0:
            self._drift += error
        elif plan == self._last_plan:
            self._drift += DRIFT_RATE * min(error, LARGEST_ERROR)
        else:
            # The one that is known less takes more of the blame.
            pair, signs = [plan, self._last_plan], np.array([1.0, -1.0])
            doubts = 1 / (1 + self.comparisons[pair])
            shifts = signs * doubts / (1 + doubts.sum()) * np.clip(error, -1, LARGEST_ERROR)
            self._errors[pair] += shifts
            self._drift -= shifts[1]
            self.comparisons[pair] = np.minimum(self.comparisons[pair] + 1, MOST_COMPARISONS)
            self._centre()
        self._last_plan = plan

    def _centre(self) -> None:
        """Take an untried plan's error to be the mean of the others'.

        Otherwise a plan that was measured too fast would keep its lead over every plan that it keeps from being tried.
        """
        compared = self.comparisons > 0
        mean = self._errors[compared].mean()
        self._errors[compared] -= mean
        self._drift += mean


def cached_costs(decoder: Decoder, plans: list[Plan], max_length: int) -> Costs:
    backend, slots = decoder.backend, decoder.slot_count
    batches = tuple(sorted({min(slots, 1 << power) for power in range(slots.bit_length() + 1)}))
    lengths = (min(SHORT, max_length), min(LONG_ON_A_GPU if backend.runner.stream else LONG, max_length))
    machine = processor_name(), device_identity(backend.device), backend.description, backend.identity
    rounds = backend.manifest.model_dump(), backend.limits.kv_cache_dtype, backend.runner.captures, plans
    memo = Memo(Costs, machine, rounds, batches, lengths)
    if costs := memo.read():
        whole = all(len(table) <= len(batches) for table in costs.seconds.values())
        if whole and (costs.batches, costs.lengths) == (batches, lengths) and costs.of(PLAIN, slots, 0) < np.inf:
            return costs
    log.info("Measuring what each kind of round costs here, once.")
    return memo.write(measure(decoder, plans, batches, lengths))


def measure(decoder: Decoder, plans: list[Plan], batches: tuple[int, ...], lengths: tuple[int, ...]) -> Costs:
    """Time real rounds over idle slots, which do all the work and emit nothing."""

    rng, vocab_size = torch.Generator().manual_seed(0), decoder.backend.manifest.target.vocab_size

    def seconds(plan: Plan, batch: int, length: int) -> float:
        # Equal tokens would all choose the same experts, and make rows look cheaper than they are.
        decoder.slots.anchor.copy_(torch.randint(vocab_size, (decoder.slot_count,), generator=rng))
        decoder.slots.history.copy_(torch.randint(vocab_size, decoder.slots.history.shape, generator=rng))
        decoder.slots.length.fill_(length)  # our kernel and TensorRT-LLM go by this, not by the span
        started = time.perf_counter()
        decoder.launch(plan, SamplingFeatures(), batch, length).outcomes()
        return max(time.perf_counter() - started, 1e-9)

    tables: dict[str, list[tuple[float, float]]] = {}
    plans, (short, long) = sorted(plans, key=lambda plan: plan.rows), lengths
    for batch in batches:
        first: list[float] = []
        for plan in plans:
            # A GPU's first run compiles and captures.
            first.append(min(seconds(plan, batch, short) for _ in range(2 if decoder.backend.runner.stream else 1)))
            # By then the step is bound by its arithmetic, and more rows cannot make a token cheaper.
            if len(first) > 2 and batch * plan.rows >= DECODE_ROWS and first[-1] > 2 * first[0]:
                break
        plans = plans[: len(first)]
        # Interleaved, so that a slow moment touches all plans alike.
        again = [[seconds(plan, batch, short) for plan in plans] for _ in range(REPEATS[batch > 1] - 1)]
        near = dict(zip(plans, _typical([first, *again]), strict=True))
        for kind in filter(None, ([plan for plan in plans if plan.runs_drafter == drafts] for drafts in (False, True))):
            # What a long context adds grows with the rows, so the two ends of each kind tell enough.
            ends = list(dict.fromkeys([kind[0], kind[-1]]))
            added = [min(seconds(plan, batch, long) for _ in range(2)) - near[plan] for plan in ends]
            for plan in kind:
                more = max(0.0, float(np.interp(plan.rows, [end.rows for end in ends], added)))
                tables.setdefault(str(plan), []).append((near[plan], near[plan] + more))
    for slot in range(decoder.slot_count):
        decoder.restart(slot)
    return Costs(batches=batches, lengths=lengths, seconds={name: tuple(table) for name, table in tables.items()})


def _typical(runs: list[list[float]]) -> list[float]:
    """Average each column without its slowest, which may be a warm-up. The fastest alone would favour a lucky plan."""
    return [fmean(sorted(column)[:-1]) for column in zip(*runs, strict=True)]
