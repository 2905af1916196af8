"""Slots share rounds and caches, and must not affect one another or keep anything of an earlier request."""

import random
from dataclasses import replace

import pytest
import torch

from dflash_trt import DFlashError
from dflash_trt.cache.holdings import whole_blocks
from dflash_trt.decode.plan import PLAIN, Plan
from tests.support.driving import Cycling, Driver, record_drafts, same_answer, state_of
from tests.support.pairs import REFERENCE, models_of, recorded, torch_models
from tests.support.stand_ins import cuda

ROWS = recorded("window")
PROMPTS = [row["prompt_ids"] for row in ROWS]
LONG = random.Random(0).choices(range(256), k=400)
TREE = Plan(8, branching=True)


@pytest.fixture(scope="module")
def models(exported):
    return models_of(exported("window"), "onnxruntime", max_num_seqs=4)


@pytest.mark.parametrize("plan", [None, TREE])
def test_alone_in_a_full_batch_and_in_a_reused_slot(models, plan):
    jobs = [(prompt, limit) for limit in (5, 30, 17) for prompt in PROMPTS]
    alone = [Driver(models, plan).answer(prompt, limit=limit) for prompt, limit in jobs]
    driver = Driver(models, plan)
    requests = [driver.submit(prompt, limit) for prompt, limit in jobs]
    assert all(same_answer(driver.finish(request), result) for request, result in zip(requests, alone, strict=True))


@pytest.mark.parametrize("plan", [None, TREE])
def test_rounds_leave_an_idle_slot_as_it_was(models, plan):
    """Slot 1 is finished and lies inside the batch. Its next turn must find both models' state whole."""
    driver, cold = Driver(models, plan), Driver(models, plan)
    jobs = zip((PROMPTS[0], LONG[:100], PROMPTS[2], PROMPTS[3]), (48, 3, 48, 48), strict=True)
    first = driver.finish([driver.submit(prompt, limit) for prompt, limit in jobs][1])
    turn = first.prompt_ids + first.token_ids + PROMPTS[1]
    warm = driver.answer(turn)
    assert warm.cached_tokens in (64, 96) and same_answer(warm, cold.answer(turn))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("plan", [None, TREE, PLAIN])
def test_nothing_that_a_request_wrote_reaches_the_next_in_its_slot(models, poison, plan):
    driver = Driver(models, plan, prefix_caching=False)
    clean = driver.answer(PROMPTS[0], limit=48, logprobs=0)
    driver.answer(LONG[:130], limit=30)
    for tensor in (*state_of(driver.decoder.target, 0), *state_of(driver.decoder.drafter, 0)):
        tensor[tensor != 0] = poison
    again = driver.answer(PROMPTS[0], limit=48, logprobs=0)
    assert same_answer(clean, again) and clean.logprobs == again.logprobs


def test_a_request_that_overflows_fails_alone_and_leaves_no_prefix(models):
    driver = Driver(models)
    victim, neighbour = (driver.submit(prompt, limit=48) for prompt in PROMPTS[:2])
    driver.step(2)
    for tensor in state_of(driver.decoder.target, victim.slot):
        tensor[:, :, :10] = torch.nan
    error = driver.finish(victim)
    assert isinstance(error, DFlashError) and "not finite" in str(error)
    assert driver.finish(neighbour).token_ids == ROWS[1]["token_ids"]
    assert driver.answer(PROMPTS[0], limit=48).token_ids == ROWS[0]["token_ids"]


@pytest.mark.parametrize("plan", [None, TREE])
def test_a_drafter_that_overflows_only_warns(models, plan, caplog):
    driver = Driver(models, plan)
    request = driver.submit(PROMPTS[0], limit=48)
    driver.step()
    for tensor in state_of(driver.decoder.drafter, request.slot):
        tensor[:, :, :8] = torch.nan
    assert driver.finish(request).token_ids == ROWS[0]["token_ids"]
    assert caplog.text.count("drafter's logits are not finite") == 1


@pytest.mark.parametrize("plans", [[TREE], [PLAIN] * 3 + [Plan(4)], [PLAIN] * 40 + [TREE], [Plan(2), TREE, PLAIN]])
def test_the_drafters_context_is_whole_after_any_rounds(models, plans):
    """Its logits equal those of a cold start from the same tokens."""
    driver = Driver(models, policy=Cycling(plans))
    seen = record_drafts(driver.decoder.drafter)
    sequence = PROMPTS[0] + driver.answer(PROMPTS[0], limit=48).token_ids
    assert sequence[len(PROMPTS[0]) :] == ROWS[0]["token_ids"] and seen
    cold = Driver(models, prefix_caching=False)
    expected = record_drafts(cold.decoder.drafter)
    for position, logits in seen:
        cold.answer(sequence[:position], limit=2)
        torch.testing.assert_close(logits, expected[-1][1][: len(logits)], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("chunk", [1, 7, 399])
def test_the_size_of_prefill_chunks_makes_no_difference(models, monkeypatch, chunk):
    prompt = LONG[: 30 if chunk == 1 else 257]
    usual = Driver(models).answer(prompt)
    monkeypatch.setattr(models.backend, "limits", replace(models.backend.limits, prefill_rows=min(chunk, 255)))
    assert same_answer(Driver(models).answer(prompt), usual)


def test_a_long_prefill_lets_others_decode(models):
    driver = Driver(models)
    short = driver.submit(PROMPTS[0], limit=48)
    driver.step()
    long, updates = driver.submit(LONG), len(short.sent)
    driver.step()
    assert not long.sent and len(short.sent) == updates + 1
    assert same_answer(driver.finish(long), Driver(models).answer(LONG))


def test_the_next_turn_reuses_both_caches_after_an_unrelated_request(models):
    driver = Driver(models)
    first = driver.answer(LONG[:300])
    driver.answer(PROMPTS[1])
    turn = LONG[:300] + first.token_ids + PROMPTS[0]
    seen, cold = record_drafts(driver.decoder.drafter), Driver(models)
    expected = record_drafts(cold.decoder.drafter)
    warm = driver.answer(turn)
    assert warm.cached_tokens >= 256
    assert same_answer(warm, cold.answer(turn))
    torch.testing.assert_close(seen[0], expected[0], atol=2e-4, rtol=1e-4)


def test_a_shared_beginning_is_copied_from_a_live_request(models):
    driver = Driver(models)
    live = driver.submit(LONG[:200] + PROMPTS[0], limit=48)
    driver.step(3)
    result = driver.answer(LONG[:200] + PROMPTS[1][3:])
    assert result.cached_tokens == whole_blocks(len(live.prompt) - 32)  # the drafter's ring needs a saved point
    assert same_answer(result, Driver(models).answer(LONG[:200] + PROMPTS[1][3:]))
    assert same_answer(driver.finish(live), Driver(models).answer(LONG[:200] + PROMPTS[0], limit=48))


def test_random_arrivals_and_cancellations(models):
    rng, driver, requests = random.Random(1), Driver(models, policy=Cycling([PLAIN, TREE, Plan(4), PLAIN])), []
    for _ in range(120):
        if rng.random() < 0.35:
            prompt = LONG[: rng.choice([1, 80, 270])] + rng.choice(PROMPTS)
            requests.append(
                driver.submit(prompt, rng.randint(1, 20), temperature=rng.choice([0, 1]), seed=rng.randrange(9))
            )
        if requests and rng.random() < 0.1:
            driver.scheduler.cancel(rng.choice(requests[-3:]))
        driver.step()
    driver.answer(PROMPTS[0])
    alone = Driver(models, PLAIN, prefix_caching=False)
    for request in requests:
        tokens = [token for update in request.sent for token in update.token_ids]
        expected = alone.answer(
            request.prompt, limit=request.answer.limit, temperature=request.options.temperature, seed=request.seed
        )
        assert tokens == expected.token_ids[: len(tokens)]
    assert sum(bool(request.sent and request.sent[-1].result) for request in requests) > 25


@pytest.mark.parametrize("name", ["window", "dflash2"])
def test_a_recorded_round_replays_on_other_slots_and_lengths(monkeypatch, name):
    """The stand-in refuses host reads while recording, and replays operations without any Python."""
    models = torch_models(REFERENCE / name, slots=3)
    extras = [{}, {"temperature": 0.9, "top_p": 0.8, "seed": 1, "presence_penalty": 0.5, "logprobs": 1}]
    jobs = [(row["prompt_ids"], 6 + 3 * number, extras[number % 2]) for number, row in enumerate(recorded(name) * 2)]

    def answers():
        driver = Driver(models, policy=Cycling([PLAIN, Plan(4), TREE]))
        return [
            driver.finish(request) for request in [driver.submit(ids, limit, **options) for ids, limit, options in jobs]
        ]

    launched, replays = answers(), cuda.Graph.replays
    cuda.enable_graphs(monkeypatch, models.backend)
    assert all(map(same_answer, answers(), launched))
    assert cuda.Graph.replays > replays + 10 and not models.backend.runner.failed_stages


def test_a_failed_capture_falls_back_with_a_warning(monkeypatch, caplog):
    models = torch_models(REFERENCE / "window")
    cuda.enable_graphs(monkeypatch, models.backend)
    driver = Driver(models)
    step = driver.decoder.target.step
    driver.decoder.target.step = lambda tree, position, *others: (int(position[0]), step(tree, position, *others))[1]
    assert driver.answer(PROMPTS[0], limit=48).token_ids == ROWS[0]["token_ids"]
    assert caplog.text.count("cannot be a CUDA graph") == 1
