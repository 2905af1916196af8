"""Drafting from the request's own text."""

import json
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.lookup import lookup
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.policy.matches import Match
from tests.ops.test_trees import paths_of
from tests.support.driving import Cycling, Driver
from tests.support.effort import examples
from tests.support.pairs import HYBRID, REFERENCE, recorded, torch_models
from tests.support.stand_ins import cuda
from tests.support.strategies import drafts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter takes host memory")
texts = st.lists(st.integers(0, 2), min_size=2, max_size=60) | st.integers(2, 40).map(lambda size: [7] * size)
PLANS = [Plan(6, True, True), Plan(32, True, True), Plan(12, lookup=True), Plan.looked_up(32), Plan.looked_up(3), PLAIN]


def longest_match(text):
    """Where the latest of the longest matches goes on, and its length, by trying them all."""
    pairs = product(range(1, lookup.LONGEST_MATCH + 1), range(1, len(text)))
    size, start = max(
        ((n, at) for n, at in pairs if n <= at and text[at - n : at] == text[-n:]), default=(0, len(text) - 1)
    )
    return [start, size]


def slots_with(*histories):
    slots = Slots.empty(len(histories), 2, torch.device("cpu"), 64)
    for slot, text in enumerate(histories):
        slots.history[slot, : len(text)], slots.length[slot] = torch.tensor(text), len(text) - 1
        slots.match[slot] = torch.tensor(longest_match(text))
    return slots


@interpreted
@pytest.mark.parametrize("form", ["host", "fixed shapes", "kernel"])
@settings(max_examples=examples(40))
@given(text=texts, count=st.integers(1, 5))
def test_every_form_finds_the_latest_longest_match_and_leaves_an_idle_slot_alone(form, text, count):
    count, idle = min(count, len(text) - 1), [5, 6, 5, 6, 9, 9]
    slots = slots_with(text[:-count], idle)
    slots.length[:], before = torch.tensor([len(text) - 1, 2]), slots.match[1].tolist()
    tokens, counts = torch.tensor([(text[-count:] + [1] * 5)[:5]] * 2), torch.tensor([count, 0])
    if form == "fixed shapes":
        lookup.note_in_fixed_shapes(slots.history, slots.length, tokens, counts, slots.match)
    else:
        lookup.note_tokens(slots, tokens, counts, fused=form == "kernel")
    assert slots.match.tolist() == [longest_match(text), before]
    assert slots.history[0, : len(text)].tolist() == text and slots.history[1, :6].tolist() == idle


def test_a_continuation_that_reaches_the_end_starts_over():
    assert lookup.continuation(slots_with([9, 1, 2, 3, 1]), 7).tolist() == [[2, 3, 1, 2, 3, 1, 2]]


@interpreted
@settings(max_examples=examples(25))
@given(drafts(), texts, st.sampled_from([0.0, 0.3, 0.99]))
def test_the_joined_tree_has_no_path_twice_and_runs_deeper_than_the_drafter(case, text, chance):
    (candidates, rows), slots = case, slots_with(text, text)
    candidates.scores = candidates.scores.log_softmax(-1)
    slots.match_chances.copy_(chance ** torch.linspace(1, 0.5, lookup.LONGEST_MATCH + 1))
    depth = max(rows - 1, candidates.tokens.shape[1])
    joined = lookup.with_continuation(candidates, slots, depth, fused=False)
    if joined.scores[0].numel() < 300:  # the interpreter takes long over each row
        fused = lookup.with_continuation(candidates, slots, depth, fused=True)
        assert torch.equal(fused.tokens, joined.tokens)
        torch.testing.assert_close(fused.scores, joined.scores)
    assert (joined.scores.exp().sum(-1) < 1.0001).all()

    tree = trees.best_tree(torch.tensor([98, 99]), joined, rows)
    paths, own = paths_of(tree, 0), tuple(lookup.continuation(slots, rows - 1)[0].tolist())
    assert len(set(paths)) == rows and (chance < 0.99 or own in paths)
    assert paths == paths_of(trees.tree_by_beams(torch.tensor([98, 99]), joined, rows), 0)


def test_chances_follow_how_matches_have_fared():
    match, first_guess = Match(start=0, length=3), Match(length=3).chance_at(3)
    assert match.judge([4, 5, 6], [4, 5, 0, 4]) == 2
    for _ in range(60):
        match.judge([4, 5, 6], [0])
    assert match.chance_at(3) < 0.05 < Match(match.shared).chance_at(3) < first_guess < match.chance_at(4)
    assert Match().chances()[0] == 0


def script_history(driver, text):
    """The tiny targets seldom repeat themselves. So the slot is shown its whole answer, as if it had come before."""
    launch, slots = driver.decoder.launch, driver.decoder.slots

    def with_the_answer(*arguments):
        sequence, held = driver.scheduler.slots[0], int(slots.length[0])
        rest = text[held + 1 :][:held]
        slots.history[0, : len(rest)], slots.match[0, 0] = torch.tensor(rest), 0
        sequence.track.match.length = 0
        slots.match_chances.fill_(0.99)
        return launch(*arguments)

    driver.decoder.launch = with_the_answer


@pytest.mark.parametrize("name", ["window", HYBRID])
@pytest.mark.parametrize("plan", [Plan(20, True, True), Plan.looked_up(20)], ids=str)
def test_rounds_longer_than_the_block_leave_both_models_right(name, plan):
    models, row = torch_models(REFERENCE / name), recorded(name)[-1]
    ends = [1 + sum(row["rounds"][:count]) for count in range(len(row["rounds"]))]
    count, end = next((count, end) for count, end in enumerate(ends) if end > 12)
    # One long round ends where a recorded one does. The drafter's own rounds after it must be the recorded ones.
    driver = Driver(models, policy=Cycling([Plan(end - 1, plan.branching, True, plan.skips_drafter), *[Plan(8)] * 99]))
    script_history(driver, row["prompt_ids"] + row["token_ids"])
    result = driver.answer(row["prompt_ids"], limit=48)
    assert result.token_ids == row["token_ids"]
    assert result.rounds[: 1 + len(row["rounds"]) - count] == [end - 1, *row["rounds"][count:]]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "top_k": 2, "seed": 1}, {"presence_penalty": -2}])
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.exhaustive(but=["False-options0", "True-options1", "False-options2"])
def test_the_text_is_the_same_in_batches_and_after_prefix_reuse(monkeypatch, options, graphs):
    models, prompts = torch_models(REFERENCE / "dflash2", slots=2), [row["prompt_ids"] for row in recorded("dflash2")]
    prompts.append([*prompts[-1], 1, 2, 3])
    expected = [Driver(models, PLAIN).answer(prompt, limit=40, **options).token_ids for prompt in prompts]
    if graphs:
        cuda.enable_graphs(monkeypatch, models.backend)
    driver = Driver(models, policy=Cycling(PLANS))
    sequences = [driver.submit(prompt, limit=40, **options) for prompt in prompts]
    results = [driver.finish(sequence) for sequence in sequences]
    assert [result.token_ids for result in results] == expected and results[-1].cached_tokens > 50
    assert [sequences[-1].track.match.start, sequences[-1].track.match.length] == longest_match(sequences[-1].tokens)
    assert "presence_penalty" not in options or sum(result.looked_up for result in results) > 10
    assert not models.backend.runner.failed_stages


def test_flags_and_the_sources_in_a_benchmark(exported, run):
    flags = (
        "--prompts",
        REFERENCE / "qwen3" / "expected.jsonl",
        "--baselines",
        "none",
        "--max-new-tokens",
        48,
        "--json",
    )
    flags += ("--speculation", "tree", "--compare", "tree:6+lookup,auto-lookup")
    arms = json.loads(run("bench", exported(), *flags).stdout)["sets"]["expected"]
    assert {arm["same_output"] for arm in arms.values()} == {4}
    assert (
        arms["ours, tree"]["accepted_drafts"]["lookup"] == arms["ours, auto-lookup"]["accepted_drafts"]["lookup"] == 0
    )
    assert min(arms["ours, tree:6+lookup"]["accepted_drafts"].values()) > 0
    assert "Leave out" in run("generate", exported(), "Hi", "--speculation", "off", "--lookup", status=1).stderr
