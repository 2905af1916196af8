import json
import random
from collections import Counter
from functools import cache

import pytest
import torch

from dflash_trt import Options, load
from dflash_trt.decode import costs, trees
from dflash_trt.decode.policy import Adaptive, Fixed, candidate_plans, expected_tokens
from dflash_trt.decode.round import PLAIN, Plan
from tests.pairs import recorded

PLANS = candidate_plans(7, 32)


def device(free_rows, long_factor=1.0):
    """Costs on a device where that many rows cost what one does."""

    def seconds(plan, batch):
        cost = max(1, plan.rows * batch / free_rows) + 0.1 * (plan != PLAIN)
        return cost, cost * long_factor ** (plan != PLAIN)

    return costs.Costs(
        batches=(1, 8), lengths=(128, 2048), seconds={str(plan): (seconds(plan, 1), seconds(plan, 8)) for plan in PLANS}
    )


@cache
def outcomes(sureness):
    """What each plan would emit in 400 rounds, found by building its real chain or tree and accepting along it.

    The drafter's probabilities are random, more peaked the higher `sureness` is, and the target's tokens are drawn
    from them. Nothing here follows the policy's own model of acceptance.
    """
    torch.manual_seed(0)
    count, depth = 400, 7
    scores = (sureness * torch.randn(count, depth, 200)).log_softmax(-1).sort(descending=True).values
    truth = torch.cat([torch.distributions.Categorical(logits=scores).sample(), torch.full((count, 1), -1)], dim=1)
    emitted = {PLAIN: [1] * count}
    for plan in PLANS[1:]:
        levels, anchor = min(depth, plan.rows - 1), torch.zeros(count, dtype=torch.long)
        candidates = trees.Candidates(torch.arange(32).expand(count, levels, -1), scores[:, :levels, None, :32])
        tree = (
            trees.best_tree(anchor, candidates, plan.rows) if plan.branching else trees.best_chain(anchor, candidates)
        )
        emitted[plan] = trees.accept_tree(tree, truth.gather(1, tree.depth), levels + 1).count.tolist()
    return emitted


USELESS, POOR, FAIR, GOOD = 0.1, 2, 5, 20  # whose first drafts are right about 0.5%, 15%, 55% and 90% of the time


def simulate(policy, table, sureness, rounds, batch=1, length=100):
    """The speed against plain decoding, and how often each plan ran."""
    rng, tokens, seconds, used = random.Random(0), 0, 0.0, Counter()
    for _ in range(rounds):
        plan = policy.choose(batch, length)
        emitted = rng.choices(outcomes(sureness)[plan], k=batch)
        policy.observe(plan, emitted)
        tokens, seconds, used[plan] = tokens + sum(emitted), seconds + table.of(plan, batch, length), used[plan] + 1
    return tokens / seconds / (batch / table.of(PLAIN, batch, length)), used


@pytest.mark.parametrize("sureness", [USELESS, POOR, FAIR, GOOD])
@pytest.mark.parametrize(("free_rows", "batch"), [(1, 1), (6, 1), (6, 8), (64, 1), (64, 8)])
def test_auto_is_near_the_best_fixed_plan(sureness, free_rows, batch):
    table = device(free_rows)
    best = max(simulate(Fixed(plan), table, sureness, 1500, batch)[0] for plan in PLANS)
    assert simulate(Adaptive(PLANS, table, 7), table, sureness, 1500, batch)[0] > 0.94 * best


def test_it_backs_off_and_comes_back():
    table = device(6)
    policy = Adaptive(PLANS, table, 7)
    assert simulate(policy, table, USELESS, 1000)[1][PLAIN] > 700
    assert simulate(policy, table, FAIR, 200)[1][PLAIN] < 60


def test_short_hard_stretches_do_not_end_speculation():
    chain = Plan(4)
    table = costs.Costs(batches=(1,), lengths=(128, 2048), seconds={str(PLAIN): ((1, 1),), str(chain): ((1.5, 1.5),)})
    policy = Adaptive([PLAIN, chain], table, 3)
    for emitted in ([3] * 6 + [1] * 7) * 20:
        assert policy.choose(1, 100) == chain
        policy.observe(chain, [emitted])


@pytest.mark.parametrize("length", [100, 4000])
def test_a_good_past_costs_little_on_text_that_the_drafter_does_not_know(length):
    table = device(3)
    policy = Adaptive(PLANS, table, 7)
    simulate(policy, table, GOOD, 500)
    assert simulate(policy, table, USELESS, 100, length=length)[0] > 0.95
    assert length == 100 or policy.choose(1, 100) != PLAIN


def test_a_long_context_can_turn_speculation_off():
    table = device(6, long_factor=2.5)
    assert not simulate(Adaptive(PLANS, table, 7), table, FAIR, 300, length=100)[1][PLAIN]
    assert simulate(Adaptive(PLANS, table, 7), table, FAIR, 300, length=6000)[1][PLAIN] > 290


def test_expected_tokens():
    assert expected_tokens(Plan(3), 0.5, 7) == 1.75
    assert expected_tokens(Plan(8), 0.5, 2) == 1.75
    assert expected_tokens(Plan(8), 0.5, 7) < expected_tokens(Plan(8, branching=True), 0.5, 7) < 8


def test_costs_are_measured_once_and_again_if_the_file_is_damaged(exported, monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))
    calls, measure, row = [], costs.measure, recorded("qwen3")[0]
    monkeypatch.setattr(costs, "measure", lambda *arguments: calls.append(1) or measure(*arguments))

    def answer():
        with load(exported(), max_num_seqs=2) as engine:
            assert engine.generate(row["prompt"], Options(max_new_tokens=48)).token_ids == row["token_ids"]

    answer()
    answer()
    assert len(calls) == 1
    (path,) = tmp_path.glob("costs/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": {}}))
    answer()
    assert len(calls) == 2
