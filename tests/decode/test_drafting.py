"""Every source of drafts gives those of a cold run, whatever the request reuses and whoever shares its batch."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt.decode.plan import PLAIN, Plan
from tests.support.driving import Cycling, Driver
from tests.support.effort import examples
from tests.support.pairs import DSPINE, HYBRID, MTP, REFERENCE, SPARSE, recorded, torch_models
from tests.support.stand_ins import cuda

TEXT = random.Random(0).choices(range(256), k=300)
PLANS = [PLAIN, PLAIN, Plan(3), Plan(8), Plan(5, branching=True), Plan(24, branching=True, lookup=True)]
SOURCES = {
    "a window": ("qwen3", {"draft_window": 24}),
    "a hybrid's window": (HYBRID, {"draft_window": 24}),
    "DSpine": (DSPINE, {}),
    "MTP": (MTP, {}),
    "Qwen4's MTP": (SPARSE, {"draft": "mtp"}),
}


def record_first_rows(driver):
    """Gives a list that collects each request's tokens and the logits for its first draft, in every round."""
    drafter, seen = driver.decoder.drafter, []
    real = drafter.propose

    def propose(slots, hidden, *others):
        for slot, logits in enumerate(drafter.logits(hidden)):
            if slots.allowance[slot]:
                seen.append((driver.scheduler.slots[slot].tokens[: slots.length[slot] + 1], logits[0].clone()))
        return real(slots, hidden, *others)

    drafter.propose = propose
    return seen


@pytest.fixture(scope="module", params=SOURCES)
def crowded(request):
    """With a pool that runs out."""
    name, export = SOURCES[request.param]
    return torch_models(REFERENCE / name, slots=3, length=320, max_total_tokens=320, prefill_rows=70, export=export)


@settings(max_examples=examples(9))
@given(st.randoms(use_true_random=True), st.sampled_from([0, 10**9]))
def test_any_mix_of_rounds_reuse_and_evictions_gives_the_drafts_of_a_cold_run(crowded, rng, host_bytes):
    driver, requests = Driver(crowded, policy=Cycling([*rng.choices(PLANS, k=4), Plan(4)]), host_bytes=host_bytes), []
    seen = record_first_rows(driver)
    for _ in range(6):
        earlier = rng.choice([TEXT, *(request.tokens for request in requests)])
        prompt = earlier[: rng.choice([1, 64, 128, 131, 220])] + rng.choices(range(9), k=rng.choice([1, 2, 70]))
        requests.append(driver.submit(prompt, rng.randint(8, 24)))
        driver.step(rng.choice([0, 1, 3, 30]))
    driver.finish(requests[-1])
    for tokens, logits in rng.sample(seen, min(8, len(seen))):
        expected = record_first_rows(cold := Driver(crowded, Plan(2)))
        cold.answer(list(tokens[:-1]), limit=2)
        torch.testing.assert_close(logits, expected[0][1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("evicted", [False, True])
def test_a_prompt_that_leaves_another_in_the_middle_reuses_it_and_fills_the_ring_again(evicted):
    models = torch_models(REFERENCE / "qwen3", export={"draft_window": 24})
    driver, branch = Driver(models, host_bytes=10**9), TEXT[:200] + TEXT[:90]
    for prompt in (TEXT, [7] * 80)[: 1 + evicted]:
        driver.answer(prompt)
    seen = record_first_rows(driver)
    assert driver.answer(branch).cached_tokens == 192
    expected = record_first_rows(cold := Driver(models))
    cold.answer(branch)
    torch.testing.assert_close(seen[0][1], expected[0][1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [DSPINE, MTP])
def test_sampled_trees_with_lookup_give_plain_decodings_text_and_are_captured(monkeypatch, name):
    models, prompt = torch_models(REFERENCE / name), recorded(name)[0]["prompt_ids"]
    # These drafters know only the greedy text, to which a low temperature keeps.
    cool, warm = ({"temperature": temperature, "seed": 1} for temperature in (0.001, 0.8))
    expected = [Driver(models, PLAIN).answer(prompt, **sampled).token_ids for sampled in (cool, warm)]
    cuda.enable_graphs(monkeypatch, models.backend)
    for plan in (Plan(4), Plan(12, branching=True, lookup=True)):
        results = [Driver(models, plan).answer(prompt, **sampled) for sampled in (cool, warm)]
        assert [result.token_ids for result in results] == expected and results[0].acceptance_length > 2
    assert not models.backend.runner.failed_stages
