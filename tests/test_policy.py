import json
import random
from collections import Counter

import pytest

from dflash_trt import Options, load
from dflash_trt.decode import costs
from dflash_trt.decode.policy import Adaptive, candidate_plans, expected_tokens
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


def simulate(policy, table, quality, rounds, batch=1, length=100):
    """The speed against plain decoding, and how often each plan ran."""
    rng, tokens, seconds, used = random.Random(0), 0, 0.0, Counter()
    means = {plan: expected_tokens(plan, quality, 7) for plan in PLANS}
    for _ in range(rounds):
        plan = policy.choose(batch, length)
        emitted = [int(means[plan] + rng.random()) for _ in range(batch)]
        policy.observe(plan, emitted)
        tokens, seconds, used[plan] = tokens + sum(emitted), seconds + table.of(plan, batch, length), used[plan] + 1
    return tokens / seconds / (batch / table.of(PLAIN, batch, length)), used


@pytest.mark.parametrize("quality", [0, 0.1, 0.5, 0.85])
@pytest.mark.parametrize(("free_rows", "batch"), [(1, 1), (6, 1), (6, 8), (64, 1), (64, 8)])
def test_auto_is_near_the_best_fixed_plan(quality, free_rows, batch):
    table = device(free_rows)
    best = max(
        expected_tokens(plan, quality, 7) * table.of(PLAIN, batch, 100) / table.of(plan, batch, 100) for plan in PLANS
    )
    speed, _ = simulate(Adaptive(PLANS, table, 7), table, quality, 1500, batch)
    assert speed > 0.95 * best


def test_it_backs_off_and_comes_back():
    table = device(6)
    policy = Adaptive(PLANS, table, 7)
    assert simulate(policy, table, 0, 1000)[1][PLAIN] > 700
    assert simulate(policy, table, 0.6, 200)[1][PLAIN] < 60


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
    simulate(policy, table, 0.7, 500)
    assert simulate(policy, table, 0, 100, length=length)[0] > 0.95
    assert length == 100 or policy.choose(1, 100) != PLAIN


def test_a_long_context_can_turn_speculation_off():
    table = device(6, long_factor=2.0)
    assert not simulate(Adaptive(PLANS, table, 7), table, 0.5, 300, length=100)[1][PLAIN]
    assert simulate(Adaptive(PLANS, table, 7), table, 0.5, 300, length=6000)[1][PLAIN] > 290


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
