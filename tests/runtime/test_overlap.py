"""A GPU's scheduling on a CPU: rounds that are launched before the last is read, and short prefills as CUDA graphs."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.decode.prefill import facing_the_front
from dflash_trt.decode.warm_up import capture_short_prefills
from dflash_trt.runtime import scheduler
from tests.cache.test_pool import KINDS, PLENTY, TEXT, TREE, assert_nothing_leaks, other_text
from tests.support.driving import Cycling, Driver, record_prefills, same_answer
from tests.support.effort import examples
from tests.support.pairs import REFERENCE, torch_models
from tests.support.stand_ins import cuda

OPTIONS = [
    {},
    {"temperature": 1, "seed": 5, "frequency_penalty": 0.5},
    {"stop": ["e"]},
    {"stop_ids": range(0, 256, 16)},
]


def overlapping(models, monkeypatch, **settings):
    monkeypatch.setattr(scheduler, "OVERLAPPED_FROM", 2)
    monkeypatch.setattr(scheduler, "is_gpu", lambda device: True)
    return Driver(models, **settings)


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=examples(6))
@given(st.randoms(use_true_random=True), st.sampled_from([0, PLENTY]), st.sampled_from([500, 2000]))
@pytest.mark.exhaustive(but=["qwen3_5"])
def test_any_mix_of_overlapped_requests_gets_the_answers_of_lone_ones(name, rng, host_bytes, pool):
    models = torch_models(REFERENCE / name, slots=5, length=400, gpu_limits=True, max_total_tokens=pool)
    alone, requests, unread = Driver(models, Plan(4), prefix_caching=False), {}, 0
    with pytest.MonkeyPatch.context() as patch:
        driver = overlapping(models, patch, policy=Cycling([TREE, PLAIN, PLAIN, Plan(4)]), host_bytes=host_bytes)
        for _ in range(12):
            earlier = rng.choice([TEXT, other_text(rng.randrange(2), 200), *(each.tokens for each in [*requests][-3:])])
            prompt = (earlier[: rng.choice([3, 64, 100, 999])] + rng.choices(range(256), k=rng.choice([1, 40])))[:330]
            options = rng.choice(OPTIONS) | {"limit": rng.choice([1, 9, 50])}
            requests |= dict.fromkeys(driver.submit_together([prompt] * rng.choice([1, 2]), **options), options)
            driver.step(rng.choice([0, 1, 2, 7]))
            unread += len(driver.scheduler.flights)
            if rng.random() < 0.15:
                driver.scheduler.cancel(rng.choice([*requests][-3:]))
            assert_nothing_leaks(driver)
        driver.answer(TEXT[:9], limit=1)
    assert unread and not any(request.in_flight for request in requests)
    for request, options in requests.items():
        tokens = [token for update in request.sent for token in update.token_ids]
        expected = alone.answer(request.prompt, **options).token_ids
        assert tokens == (expected if request.sent and request.sent[-1].result else expected[: len(tokens)])


@pytest.mark.parametrize("name", KINDS)
def test_overlapped_requests_in_scattered_slots_have_the_rounds_of_lone_ones(name, monkeypatch):
    """Rounds show the drafter's state, which the text does not."""
    alone = Driver(torch_models(REFERENCE / name), prefix_caching=False)
    models, rng = torch_models(REFERENCE / name, slots=6, gpu_limits=True), random.Random(0)
    cuda.enable_graphs(monkeypatch, models.backend)
    monkeypatch.setattr("dflash_trt.bundle.limits.CAPTURED_PREFILL_ROWS", 128)
    monkeypatch.setattr("dflash_trt.decode.prefill.CAPTURED_PREFILL_ROWS", 128)
    models.backend.runner._captured_spans[:] = [models.limits.cache_rows]
    driver = overlapping(models, monkeypatch, prefix_caching=False)
    with models.backend.active():
        capture_short_prefills(driver.decoder, 512)
    steps, requests = record_prefills(driver), []
    for sizes, limits in (([9] * 6, [40, 3, 40, 3, 40, 3]), ([20, 5, 31], [9] * 3), ([90, 200], [9] * 2), ([70], [9])):
        requests += [
            driver.submit(rng.choices(range(256), k=size), limit) for size, limit in zip(sizes, limits, strict=True)
        ]
        driver.step(4)
    results = [driver.finish(request) for request in requests]
    assert [20, 5, 31] in steps and not models.backend.runner.failed_stages
    assert {"prefill", "first token"} <= {stage for stage, _ in models.backend.runner._recorded[driver.decoder.target]}
    for request, result in zip(requests, results, strict=True):
        assert same_answer(result, alone.answer(request.prompt, limit=request.answer.limit))


def test_a_hybrid_that_the_device_has_taken_further_is_not_copied_as_it_stands(monkeypatch):
    models = torch_models(REFERENCE / KINDS[1], slots=3, gpu_limits=True)
    alone, driver = Driver(models, PLAIN, prefix_caching=False), overlapping(models, monkeypatch, plan=PLAIN)
    first, _ = driver.submit(TEXT[:60]), driver.submit(TEXT[70:80])
    while first.num_cached_tokens < 64:  # the end of a block
        driver.step()
    assert first.ahead
    second = driver.answer(first.tokens + TEXT[:3], logprobs=0)
    expected = alone.answer(second.prompt_ids, logprobs=0)
    assert [e.logprob for e in second.logprobs] == pytest.approx([e.logprob for e in expected.logprobs], abs=1e-3)


@given(st.sets(st.integers(0, 9), min_size=1, max_size=4))
def test_slots_that_change_places_with_the_first_ones_do_not_cross(slots):
    order = facing_the_front(slots)
    assert set(order) == slots and all(slot == place or slot >= len(slots) for place, slot in enumerate(order))
