"""Which kind of round to run next."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.ops.slots import LONGEST_MATCH
from dflash_trt.policy.acceptance import NO_MATCH, QUALITIES, Odds, expected_tokens
from dflash_trt.policy.costs import Corrections, Costs
from dflash_trt.policy.matches import Match

FIRST_GUESS = 0.5
MEMORY = 0.975  # how much of a request's evidence a round leaves standing
SHARED_MEMORY = 0.996  # and of all requests' evidence, which has to outlast one hard answer
SHARED_WEIGHT = 16.0  # of what earlier requests have shown, for a new one. That is worth some six of its own rounds
PROBE_BUDGET = 0.005  # the share of time spent on plans that seem worse, to find out whether they are
# The plain rounds' worth of time that a losing streak may cost before older evidence is dropped. With less, the
# hard stretches of any text would end speculation.
PATIENCE = 4.0
SHARED_PATIENCE = 14  # the same for all requests' evidence, as drafting rounds in a row that gain nothing


@dataclass
class Quality:
    """Evidence about the drafter: for each quality, the tokens seen less those it predicts. The estimate has none."""

    surplus: np.ndarray
    _streak: np.ndarray = field(default_factory=lambda: 0 * QUALITIES)
    _lost: float = 0.0

    @classmethod
    def guessed(cls, quality: float, weight: float) -> "Quality":
        return cls(weight * (quality - QUALITIES))

    @property
    def index(self) -> int:
        return int(np.abs(self.surplus).argmin())

    def add(self, surplus: np.ndarray, loss: float, patience: float) -> None:
        """Add a drafting round's evidence. Losses add up to a streak, which ends when gains have made up for them."""
        self.surplus, self._streak = self.surplus + surplus, self._streak + surplus
        self._lost += min(loss, patience / 2)  # one round is no streak
        if self._lost > patience:  # the text has changed
            self.surplus = self._streak
        if not 0 < self._lost <= patience:
            self._streak, self._lost = 0 * QUALITIES, 0.0


@dataclass
class Track:
    """How each source of drafts has fared on one request."""

    match: Match = field(default_factory=Match)
    quality: Quality | None = None  # until the policy first sees the request


@dataclass(frozen=True, eq=False)
class Batch:
    tracks: list[Track]  # of the requests that are decoding
    slots: int  # that the round covers
    length: int  # of the longest of them
    features: SamplingFeatures = field(default_factory=SamplingFeatures)
    largest_tree: int = DECODE_ROWS  # that the backend can verify in this round

    def allows(self, plan: Plan) -> bool:
        return not (plan.branching and plan.rows > self.largest_tree)


class Policy(Protocol):
    plans: list[Plan]  # all that a round may run

    def choose(self, batch: Batch) -> Plan:
        """Choose the next round's plan, among those that the batch allows."""

    def observe(self, batch: Batch, plan: Plan, emitted: list[int], seconds: float) -> None:
        """Learn from a batch's round, perhaps after the next was chosen. A request that had ended emits nothing."""


class Fixed:
    """A policy that takes the first of its plans that is allowed."""

    def __init__(self, *plans: Plan) -> None:
        self.plans = list(dict.fromkeys([*plans, PLAIN]))

    def choose(self, batch: Batch) -> Plan:
        return next(filter(batch.allows, self.plans))

    def observe(self, batch: Batch, plan: Plan, emitted: list[int], seconds: float) -> None:
        pass


class Adaptive:
    """A policy that takes the plan whose expected tokens most exceed what its time is worth.

    A request's match and the drafter's quality on it predict every plan's acceptance. So a round of any plan is
    evidence about all of them. A request starts from what others of about its length have shown, since a drafter
    without a window fails beyond the lengths that it was trained on.
    """

    def __init__(self, plans: list[Plan], costs: Costs, depth: int) -> None:
        self.plans = [plan for plan in plans if costs.of(plan, 1, 0) < np.inf]
        self._index = {plan: index for index, plan in enumerate(self.plans)}
        self._runs_drafter = np.array([plan.runs_drafter for plan in self.plans])
        self._expected = cache(partial(expected_tokens, self.plans, depth))
        self._table_costs = cache(lambda slots, length: np.array([costs.of(p, slots, length) for p in self.plans]))
        self._shared: dict[int, Quality] = defaultdict(lambda: Quality.guessed(FIRST_GUESS, 8))
        self._corrections: dict[object, Corrections] = defaultdict(lambda: Corrections(len(self.plans)))
        self._allowance, self._probes = 0.0, np.zeros(len(self.plans))
        # What each batch's choice rested on: its requests' tables of expected tokens, and the plans' relative costs.
        self._forecasts: WeakKeyDictionary[Batch, tuple[list[np.ndarray], np.ndarray]] = WeakKeyDictionary()

    def choose(self, batch: Batch) -> Plan:
        qualities = [self._quality_of(track, batch) for track in batch.tracks]
        tables = [self._expected(_odds(track.match)) for track in batch.tracks]
        by_request = [table[:, quality.index] for table, quality in zip(tables, qualities, strict=True)]
        tokens = sum(by_request) / len(by_request)

        costs = self._costs_for(batch) * self._corrections_for(batch).factors
        costs = costs / costs[self._index[PLAIN]]
        self._forecasts[batch] = tables, costs
        if batch.largest_tree < DECODE_ROWS:
            costs = np.where(list(map(batch.allows, self.plans)), costs, np.inf)
        speeds = tokens / costs
        best = int(speeds.argmax())
        return self.plans[self._probe(best, costs - tokens / speeds[best])]

    def _probe(self, best: int, losses: np.ndarray) -> int:
        """Give the best plan, or now and then another. `losses` are the time that each would waste, in plain rounds."""
        self._allowance += PROBE_BUDGET
        prices = (losses + PROBE_BUDGET) * (1 + self._probes)  # so that the near misses take turns
        prices[best] = np.inf
        if not self._runs_drafter[best]:  # lookup is judged for nothing in every round, and the drafter is not
            prices = np.where(self._runs_drafter, prices / 4, prices)
        if not losses[other := int(prices.argmin())] + 4 * PROBE_BUDGET < self._allowance or other == best:
            return best
        self._allowance, self._probes = 0.0, MEMORY * self._probes
        self._probes[other] += 1
        return other

    def observe(self, batch: Batch, plan: Plan, emitted: list[int], seconds: float) -> None:
        index, (tables, relative_costs) = self._index[plan], self._forecasts[batch]
        qualities = [self._quality_of(track, batch) for track in batch.tracks]
        self._corrections_for(batch).add(index, seconds / self._costs_for(batch)[index])
        shared = self._shared_for(batch)
        shared.surplus = SHARED_MEMORY * shared.surplus
        for quality in qualities:
            quality.surplus = MEMORY * quality.surplus
        if not (plan.runs_drafter and any(emitted)):
            return

        surpluses = []
        for quality, table, count in zip(qualities, tables, emitted, strict=True):
            if count:
                surpluses.append(count - table[index])
                quality.add(surpluses[-1], relative_costs[index] - count, PATIENCE)
        shared.add(np.mean(surpluses, axis=0), 1 if max(emitted) <= 1 else -np.inf, SHARED_PATIENCE)

    def _quality_of(self, track: Track, batch: Batch) -> Quality:
        if track.quality is None:
            track.quality = Quality.guessed(QUALITIES[self._shared_for(batch).index], SHARED_WEIGHT)
        return track.quality

    def _shared_for(self, batch: Batch) -> Quality:
        return self._shared[(batch.length // 512).bit_length()]

    def _corrections_for(self, batch: Batch) -> Corrections:
        return self._corrections[batch.slots, batch.features, (batch.length // 2048).bit_length()]

    def _costs_for(self, batch: Batch) -> np.ndarray:
        return self._table_costs(batch.slots, batch.length // 128 * 128)


def _odds(match: Match) -> Odds:
    """Give a match's odds, rounded so that few tables are needed. For a long match, round how seldom it ends."""
    if not match.length:
        return NO_MATCH
    first, later = match.chance_at(match.length), match.chance_at(LONGEST_MATCH)
    return min(round(first, 1), 0.95), 1 - 2.0 ** max(-5, round(np.log2(1 - later + 1e-6)))


@dataclass(frozen=True)
class Sizes:
    """The rows that are worth trying for each kind of plan."""

    chains: tuple[int, ...]  # with any, the drafter's whole block is tried too
    trees: tuple[int, ...]
    lookup_beside_drafter: tuple[int, ...]
    lookup_alone: tuple[int, ...]


_LOOKUPS = (2, 3, 4, 6, 12, 18, DECODE_ROWS)
MANY = Sizes((2, 3, 4, 8), (4, 6, 8, 12, 16, 24, DECODE_ROWS), _LOOKUPS, _LOOKUPS)
FEW = Sizes((4,), (16, DECODE_ROWS), (8,), (4, 16, DECODE_ROWS))  # each is captured, and a GPU's rows are nearly free
FEWEST = Sizes((), (16,), (16,), (4, 16))  # each is captured for every span


def candidate_plans(depth: int, largest_tree: int, sizes: Sizes = MANY, lookup_rows: int = 0) -> list[Plan]:
    """List the plans to try with a drafter of that depth, 0 for none. Lookup may fill up to `lookup_rows` rows."""
    trees = [rows for rows in sizes.trees if rows <= largest_tree]
    chains = {rows for rows in (*sizes.chains, depth + 1) if 1 < rows <= depth + 1 and (sizes.chains or not trees)}
    if not lookup_rows:
        return [PLAIN, *(Plan(rows) for rows in sorted(chains)), *(Plan(rows, branching=True) for rows in trees)]
    # With lookup, a small tree does all that a chain would, and a long match needs no drafter.
    chains = {rows for rows in chains if not trees or rows < trees[0]}
    alone = {min(rows, lookup_rows) for rows in (sizes.lookup_beside_drafter if depth else sizes.lookup_alone)}
    return [
        PLAIN,
        *(Plan.looked_up(rows) for rows in sorted(alone)),
        *(Plan(rows, lookup=True) for rows in sorted(chains)),
        *(Plan(rows, branching=True, lookup=True) for rows in trees),
    ]
