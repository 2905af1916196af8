"""How many tokens each plan would emit, given one number for the drafter and two for the match."""

import heapq
from itertools import accumulate

import numpy as np

from dflash_trt.decode.plan import Plan

# The drafter's quality is the chance that its first choice is right, given that the drafts before it were.
QUALITIES = np.linspace(0, 0.98, 25)

Odds = tuple[float, float]  # that the continuation's first token is right, and that one after a long match is
NO_MATCH: Odds = (0.0, 0.0)


def expected_tokens(plans: list[Plan], depth: int, odds: Odds) -> np.ndarray:
    """Give the tokens [plans, qualities] that a round is expected to emit, with a drafter of that depth."""
    table = np.empty((len(plans), len(QUALITIES)))
    kinds = [(plan.branching, plan.lookup, plan.runs_drafter) for plan in plans]
    for kind in set(kinds):
        indices = [index for index, other in enumerate(kinds) if other == kind]
        rows, (branching, lookup, runs_drafter) = np.array([plans[index].rows for index in indices]), kind
        for column, quality in enumerate(QUALITIES):
            chances = _by_rank(quality, rows.max() - 1 if branching else 1) if runs_drafter else []
            totals = _totals(chances, depth, odds if lookup else NO_MATCH, rows.max(), branching)
            table[indices, column] = np.array(totals)[rows - 1]
    return table


def _by_rank(quality: float, count: int) -> list[float]:
    """Give the chance of each of the drafter's candidates. Those after the first follow Zipf's law."""
    chances = [quality, *(0.6 * quality * (1 - quality) / rank for rank in range(1, count))]
    # The chances cannot add up to more than 1. The last ranks give way, so that a larger tree never seems worse.
    return np.diff(np.cumsum([0.0, *chances]).clip(max=1)).tolist()


def _totals(chances: list[float], depth: int, odds: Odds, rows: int, branching: bool) -> list[float]:
    """Sum the chances of the best row, the best two and so on. A chain cannot go back to an earlier parent."""
    first, later = odds
    reached: list[float] = []
    # Each entry is (minus a row's chance, its depth, its rank or else -1 on the continuation, its parent's chance).
    frontier = [(-1.0, 0, -1, 1.0)]
    while frontier and len(reached) < rows:
        negated, level, rank, parent = heapq.heappop(frontier)
        reached.append(chance := -negated)
        if not branching:
            frontier.clear()
        elif 0 <= rank < len(chances) - 1:
            heapq.heappush(frontier, (-parent * chances[rank + 1], level, rank + 1, parent))
        if rank < 0 and first:
            follows = later + (first - later) * 0.75**level  # each right token lengthens the match
            heapq.heappush(frontier, (-chance * follows, level + 1, -1, chance))
            chance *= 1 - follows
        if chances and level < depth:
            heapq.heappush(frontier, (-chance * chances[0], level + 1, 0, chance))
    return list(accumulate(reached + [0.0] * (rows - len(reached))))
