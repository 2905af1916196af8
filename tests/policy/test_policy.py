import json
import random
from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import Options, load
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.tree import trees
from dflash_trt.policy import costs
from dflash_trt.policy.acceptance import NO_MATCH, QUALITIES, expected_tokens
from dflash_trt.policy.choice import Adaptive, Batch, Fixed, Track, candidate_plans
from tests.support.pairs import recorded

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


def simulate(policy, table, sureness, rounds, batch=1, length=100, tracks=None, noise=0.0):
    """The speed against plain decoding, and how often each plan ran. Without `tracks`, requests last 50 rounds."""
    rng, tokens, seconds, used = random.Random(0), 0, 0.0, Counter()
    for number in range(rounds):
        if number % 50 == 0:
            requests = Batch(tracks or [Track() for _ in range(batch)], batch, length)
        plan = policy.choose(requests)
        emitted, cost = rng.choices(outcomes(sureness)[plan], k=batch), table.of(plan, batch, length)
        policy.observe(requests, plan, emitted, cost * rng.lognormvariate(0, noise))
        tokens, seconds, used[plan] = tokens + sum(emitted), seconds + cost, used[plan] + 1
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
    policy, batch, used = Adaptive([PLAIN, chain], table, 3), Batch([Track()], 1, 100), Counter()
    for emitted in ([3] * 6 + [1] * 7) * 20:
        used[plan := policy.choose(batch)] += 1
        policy.observe(batch, plan, [min(emitted, plan.rows)], table.of(plan, 1, 100))
    assert used[PLAIN] < 8


def test_one_hard_answer_does_not_keep_the_drafter_from_the_next():
    chain = Plan(4)
    table = costs.Costs(batches=(1,), lengths=(128, 2048), seconds={str(PLAIN): ((1, 1),), str(chain): ((1.6, 1.6),)})
    policy, easy, hard = Adaptive([PLAIN, chain], table, 3), [1, 2, 3, 1, 2] * 20, [1] * 90
    for answer in (easy, easy, easy, hard):
        batch = Batch([Track()], 1, 100)
        for emitted in answer:
            plan = policy.choose(batch)
            policy.observe(batch, plan, [min(emitted, plan.rows)], table.of(plan, 1, 100))
    for requests, expected in ((batch, PLAIN), (Batch([Track()], 1, 100), chain)):
        assert [policy.choose(requests) for _ in range(5)].count(expected) >= 4  # one may be a probe


@pytest.mark.parametrize("length", [100, 4000])
def test_a_good_past_costs_little_on_text_that_the_drafter_does_not_know(length):
    table = device(3)
    policy = Adaptive(PLANS, table, 7)
    simulate(policy, table, GOOD, 500)
    assert simulate(policy, table, USELESS, 100, length=length)[0] > 0.95
    assert length == 100 or policy.choose(Batch([Track()], 1, 100)) != PLAIN


def test_a_long_context_can_turn_speculation_off():
    table = device(6, long_factor=2.5)
    assert simulate(Adaptive(PLANS, table, 7), table, FAIR, 300, length=100)[1][PLAIN] < 3
    assert simulate(Adaptive(PLANS, table, 7), table, FAIR, 300, length=6000)[1][PLAIN] > 290


def test_expected_tokens():
    def tokens(plan, depth=7, odds=NO_MATCH):
        return expected_tokens([plan], depth, odds)[0, 12]

    q = QUALITIES[12]
    assert tokens(Plan(3)) == tokens(Plan(8), depth=2) == pytest.approx(1 + q + q**2)
    assert tokens(Plan(8)) < tokens(Plan(8, branching=True)) == tokens(Plan(8, True, lookup=True)) < 8
    assert tokens(Plan.looked_up(12), odds=(0.9, 0.9)) == pytest.approx(sum(0.9**level for level in range(12)))
    assert tokens(Plan(12, True, lookup=True), odds=(0.9, 0.9)) >= tokens(Plan.looked_up(12), odds=(0.9, 0.9))


@pytest.mark.parametrize("seed", range(6))
def test_real_rounds_correct_a_noisy_start_up(seed):
    """Each plan was measured up to 40% too slow or too fast, and real rounds are noisy too."""
    truth, rng = device(6), random.Random(seed)
    errors = {name: rng.uniform(0.6, 1.4) for name in truth.seconds}
    errors["tree:6"] = 1.4  # the best
    seconds = {name: tuple((a * errors[name], b * errors[name]) for a, b in own) for name, own in truth.seconds.items()}
    policy = Adaptive(PLANS, truth.model_copy(update={"seconds": seconds}), 7)
    simulate(policy, truth, FAIR, 3000, noise=0.1)
    best = max(simulate(Fixed(plan), truth, FAIR, 1000)[0] for plan in PLANS)
    assert simulate(policy, truth, FAIR, 1000, noise=0.1)[0] > 0.94 * best


def test_each_request_is_judged_by_its_own_rounds():
    table, easy, hard = device(3), [Track()], [Track()]
    policy, used = Adaptive(PLANS, table, 7), {GOOD: Counter(), USELESS: Counter()}
    for _ in range(40):
        for sureness, tracks in ((GOOD, easy), (USELESS, hard)):
            used[sureness] += simulate(policy, table, sureness, 5, tracks=tracks)[1]
    assert used[GOOD][PLAIN] < 10 and used[USELESS][PLAIN] > 150


def test_rows_go_to_a_long_match_and_none_to_a_missing_one():
    plans = candidate_plans(0, 0, lookup_rows=32)
    seconds = {str(plan): ((cost := 1 + plan.rows / 5, cost),) for plan in plans}
    policy, track = Adaptive(plans, costs.Costs(batches=(1,), lengths=(128, 2048), seconds=seconds), 0), Track()

    def rows(match_length):
        track.match.length = match_length
        return policy.choose(Batch([track], 1, 100)).rows

    assert rows(0) == 1 and rows(1) <= 2 and rows(16) >= 6
    for _ in range(50):
        track.match.judge([1, 2], [3])
    assert rows(16) < 3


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
    (path,) = tmp_path.glob("results/Costs-*")
    sound = json.loads(path.read_text())
    a_row_too_many = {plan: [*table, table[-1]] for plan, table in sound["seconds"].items()}
    for seconds in ({}, a_row_too_many):
        path.write_text(json.dumps(sound | {"seconds": seconds}))
        answer()
    assert len(calls) == 3


@st.composite
def cost_tables(draw):
    """Any that could be measured or read: plain decoding at every batch, and other plans at the first few or none."""
    seconds = st.sampled_from([1e-9, 1e-4, 0.01, 0.011, 3.0, 1e6])
    rows = {str(plan): 3 if plan == PLAIN else draw(st.integers(0, 3)) for plan in PLANS}
    tables = {name: tuple((draw(seconds), draw(seconds)) for _ in range(count)) for name, count in rows.items()}
    return costs.Costs(batches=(1, 4, 7), lengths=(128, draw(st.sampled_from([128, 2048]))), seconds=tables)


@settings(max_examples=40)
@given(cost_tables(), st.integers(0, 999))
def test_no_table_of_costs_stops_the_policy_or_gets_an_illegal_plan(table, seed):
    rng, policy, tracks = random.Random(seed), Adaptive(PLANS, table, 7), [Track() for _ in range(7)]
    for _ in range(100):
        slots, limits = rng.randint(1, 7), {"largest_tree": rng.choice([2, 7, 32])}
        batch = Batch(tracks[:slots], slots, rng.choice([1, 500, 200_000]), **limits)
        plan = policy.choose(batch)
        assert batch.allows(plan) and table.of(plan, slots, batch.length) < float("inf")
        policy.observe(batch, plan, [rng.randint(1, min(plan.rows, 8))] * slots, rng.choice([0, 1e-7, 0.01, 1e4]))


def test_where_integer_kernels_take_no_tree_auto_runs_only_plans_that_it_has_costs_for(exported, monkeypatch):
    """A tree seems best, and the full chain was too slow to measure for a batch."""

    def measured(decoder, plans, batches, lengths):
        seconds = {str(plan): ((1 + (not plan.branching) * plan.rows,) * 2,) * len(batches) for plan in plans}
        seconds["chain:8"] = seconds["chain:8"][:1]
        return costs.Costs(batches=batches, lengths=lengths, seconds=seconds)

    monkeypatch.setattr(costs, "measure", measured)
    prompts, options = [list(range(start, 120)) for start in range(3)], Options(max_new_tokens=24, ignore_eos=True)
    answers = []
    for speculation in ("auto", "off"):
        with load(exported(quantize="int8"), speculation=speculation, lookup=False, max_num_seqs=3) as engine:
            answers.append([result.token_ids for result in engine.generate_many(prompts, options)])
    assert answers[0] == answers[1]
