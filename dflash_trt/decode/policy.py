"""Which kind of round to run next."""

import heapq
from collections import defaultdict
from typing import Protocol

import numpy as np

from dflash_trt.bundle.limits import DECODE_ROWS
from dflash_trt.decode.costs import Costs
from dflash_trt.decode.round import PLAIN, Plan

# The chance that the drafter's first choice is right, given that the drafts before it were.
QUALITIES = np.linspace(0, 0.98, 50)
FIRST_GUESS = 0.5
MEMORY = 0.975  # how much of the evidence a round leaves standing
PROBE_BUDGET = 0.015  # the share of time spent finding out whether speculation pays again
# The plain rounds' worth of time that a losing streak may cost before older evidence is dropped. With less, the
# hard stretches of any text would end speculation.
PATIENCE = 4.0


class Policy(Protocol):
    plans: list[Plan]  # all that a round may run

    def choose(self, batch: int, length: int) -> Plan: ...

    def observe(self, plan: Plan, emitted: list[int]) -> None: ...


class Fixed:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.plans = plan, list(dict.fromkeys([plan, PLAIN]))  # the latter past the drafter's positions

    def choose(self, batch: int, length: int) -> Plan:
        return self.plan

    def observe(self, plan: Plan, emitted: list[int]) -> None:
        pass


class Quality:
    """A running estimate of the drafter's quality on one kind of text."""

    def __init__(self) -> None:
        # For each quality, the tokens seen less those it predicts. The estimate is where that is zero.
        self._surplus = 4 * (FIRST_GUESS - QUALITIES)
        self._streak, self._lost = 0 * QUALITIES, 0.0

    @property
    def index(self) -> int:
        return int(np.abs(self._surplus).argmin())

    def fade(self) -> None:
        self._surplus = MEMORY * self._surplus

    def add(self, surplus: np.ndarray, loss: float) -> None:
        """One drafting round, which took `loss` plain rounds longer than its tokens were worth."""
        self._surplus, self._streak, self._lost = self._surplus + surplus, self._streak + surplus, self._lost + loss
        if self._lost > PATIENCE:  # the text has changed
            self._surplus = self._streak
        if not 0 < self._lost <= PATIENCE:
            self._streak, self._lost = 0 * QUALITIES, 0.0


class Adaptive:
    """Takes the plan with the most expected tokens a second, from measured costs and recent acceptance.

    One number, the drafter's quality, predicts every plan's acceptance. So a round of any plan is
    evidence about all of them. It is kept for each range of lengths, since a drafter fails beyond those
    that it was trained on.
    """

    def __init__(self, plans: list[Plan], costs: Costs, depth: int) -> None:
        self.plans = [plan for plan in plans if costs.of(plan, 1, 0) < np.inf]
        self._plans, self._costs = [plan for plan in plans if plan != PLAIN], costs
        self._expected = np.array([[expected_tokens(plan, q, depth) for q in QUALITIES] for plan in self._plans])
        self._qualities: dict[int, Quality] = defaultdict(Quality)
        self._quality, self._last_costs = self._qualities[0], np.ones(len(self._plans))
        self._allowance = 0.0
        self._relative_costs: dict[tuple[int, int], np.ndarray] = {}

    def choose(self, batch: int, length: int) -> Plan:
        costs = self._last_costs = self._costs_at(batch, length)
        self._quality = self._qualities[(length // 512).bit_length()]
        tokens = self._expected[:, self._quality.index]
        best = int((tokens / costs).argmax())
        # Time lost against plain decoding, in plain rounds. Near the break-even point probes are frequent.
        loss = costs[best] - tokens[best]
        if loss <= 0:
            return self._plans[best]
        self._allowance += PROBE_BUDGET
        if self._allowance < loss:
            return PLAIN
        self._allowance = 0.0
        return self._plans[best]

    def observe(self, plan: Plan, emitted: list[int]) -> None:
        self._quality.fade()
        if plan != PLAIN:
            index, tokens = self._plans.index(plan), sum(emitted)
            loss = min(self._last_costs[index] - tokens / len(emitted), PATIENCE / 2)  # one round is no streak
            self._quality.add(tokens - len(emitted) * self._expected[index], loss)

    def _costs_at(self, batch: int, length: int) -> np.ndarray:
        key = (batch, length // 128 * 128)
        if key not in self._relative_costs:
            costs = np.array([self._costs.of(plan, *key) for plan in self._plans])
            self._relative_costs[key] = costs / self._costs.of(PLAIN, *key)
        return self._relative_costs[key]


def candidate_plans(depth: int, largest_tree: int, few: bool = False) -> list[Plan]:
    """On a GPU there are `few`, since each is captured in many shapes and its rows are nearly free."""
    chain_sizes, tree_sizes = ((4,), (16, DECODE_ROWS)) if few else ((2, 3, 4, 8), (4, 6, 8, 12, 16, 24, DECODE_ROWS))
    chains = {rows for rows in chain_sizes if rows <= depth} | {depth + 1}
    trees = [rows for rows in tree_sizes if rows <= largest_tree]
    return [PLAIN, *(Plan(rows) for rows in sorted(chains)), *(Plan(rows, branching=True) for rows in trees)]


def expected_tokens(plan: Plan, quality: float, depth: int) -> float:
    """The tokens a round emits, if the candidates after the first are right by Zipf's law."""
    runners_up = range(1, plan.rows - 1) if plan.branching else ()
    chances = [quality, *(0.6 * quality * (1 - quality) / rank for rank in runners_up)]
    # The chances cannot add up to more than 1. The last ranks give way, so that a larger tree never seems worse.
    chances = np.diff(np.cumsum([0.0, *chances]).clip(max=1)).tolist()
    total, frontier = 0.0, [(-1.0, 0)]
    for _ in range(plan.rows):
        if frontier:
            negated, level = heapq.heappop(frontier)
            total -= negated
            for chance in chances if level < depth else ():
                heapq.heappush(frontier, (negated * chance, level + 1))
    return total
