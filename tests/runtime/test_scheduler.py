"""Who gets a slot and who is prefilled first, and the engine's thread around that."""

import gc
import random
import threading
import weakref

import pytest
import torch

from dflash_trt import BusyError, DFlashError, Options
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN
from tests.support.driving import Driver, record_prefills, same_answer
from tests.support.pairs import REFERENCE, recorded, torch_models
from tests.support.stand_ins import cuda

ROWS = recorded("qwen3")
PROMPTS = [row["prompt_ids"] for row in ROWS]


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(scope="module")
def models():
    return torch_models(REFERENCE / "qwen3", slots=4, length=2100)


def test_a_long_prompt_is_served_while_shorter_ones_keep_arriving(models):
    driver = Driver(models, prefix_caching=False)
    long = driver.submit(text(0, 2000), limit=1)
    for step in range(16):  # twice the chunks that it needs
        if driver.scheduler.load().waiting < 3:
            driver.submit_together([text(step + 1, 600), text(-step - 1, 600)], limit=1)
        driver.step()
    assert long.sent


def test_a_short_prompt_does_not_wait_for_a_long_one(models):
    driver = Driver(models)
    long, short = driver.submit(text(0, 2000)), driver.submit(text(1, 200))
    driver.step(2)
    assert short.sent and not long.sent


@pytest.mark.parametrize("choices", [1, 2, 8])
def test_a_small_request_passes_a_crowd_of_large_calls(models, choices):
    driver = Driver(models)
    crowd = [driver.submit_together([text(seed, 250)] * choices, limit=1) for seed in range(16)]
    driver.step()
    small = driver.submit(text(-1, 20), limit=1)
    while not small.sent:
        driver.step()
    assert sum(any(choice.sent for choice in call) for call in crowd) <= len(driver.scheduler.slots) + 1


def test_a_large_request_gets_a_slot_while_small_ones_keep_the_queue_full(models):
    driver = Driver(models)
    earlier = [driver.submit(text(seed, 10), limit=1) for seed in range(8)]
    large, later = driver.submit(text(-1, 200), limit=1), []
    while not large.sent:
        later += [driver.submit(text(len(later), 2), limit=1) for _ in range(8)]
        assert sum(bool(small.sent) for small in later) <= len(earlier) + 2 * len(driver.scheduler.slots)
        driver.step()


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(("name", "slots"), [("qwen3", 4), ("qwen3", 1), ("window", 4), ("window", 1)])
@pytest.mark.exhaustive(but=["qwen3-4-False", "qwen3-1-True", "window-4-True", "window-1-False"])
def test_choices_prefill_their_prompt_once(name, slots, prefix_caching):
    models, prompt = torch_models(REFERENCE / name, slots=slots), text(0, 400)
    driver = Driver(models, prefix_caching=prefix_caching)
    steps = record_prefills(driver)
    results = [driver.finish(choice) for choice in driver.submit_together([prompt] * 6, temperature=1, seed=3)]
    assert sum(map(sum, steps)) == 400 + 5  # each later choice runs the last token again, for its logits
    alone = Driver(models).answer(prompt, temperature=1, seed=3)
    assert all(same_answer(result, alone) for result in results)


@pytest.mark.parametrize("name", ["qwen3", "window"])
def test_requests_that_arrive_together_share_a_system_prompt_only_with_prefix_caching(name):
    models = torch_models(REFERENCE / name, slots=3)
    for prefix_caching, cached in ((True, [0, 384, 384]), (False, [0, 0, 0])):
        driver = Driver(models, prefix_caching=prefix_caching)
        requests = [driver.submit([*text(0, 400), number, *text(number, 80)]) for number in (1, 2, 3)]
        assert [driver.finish(request).cached_tokens for request in requests] == cached
        assert same_answer(driver.finish(requests[2]), Driver(models).answer(requests[2].prompt))


def test_a_choice_goes_on_if_the_one_that_it_waits_for_is_cancelled(models):
    driver = Driver(models)
    first, second = driver.submit_together([text(0, 900)] * 2)
    driver.step()
    driver.scheduler.cancel(first)
    assert driver.finish(second).cached_tokens == 256 and not first.sent


@pytest.fixture
def held(monkeypatch):
    """Rounds stop at `entered` until `release` is set."""
    entered, release, launch = threading.Event(), threading.Event(), Decoder.launch
    monkeypatch.setattr(Decoder, "launch", lambda *given: (entered.set(), release.wait(30), launch(*given))[2])
    return entered, release


def test_the_queue_is_bounded_and_cancelling_makes_room(models, held):
    entered, release = held
    with models.start("chain", slots=1, max_queued=1) as engine:
        running = engine.stream(PROMPTS[0])
        assert entered.wait(30)
        queued = engine.stream(PROMPTS[1])
        with pytest.raises(BusyError, match="queue"):
            engine.stream(PROMPTS[2])
        queued.close()
        last = engine.stream(PROMPTS[2], Options(max_new_tokens=48))
        del running  # dropping a stream cancels it too
        release.set()
        assert last.result().token_ids == ROWS[2]["token_ids"]
        with pytest.raises(DFlashError, match="closed"):
            queued.result()


def test_a_request_cancelled_in_the_queue_is_dropped_at_once(models, held):
    class Marked(Options):
        """Only so that it can be watched."""

    entered, release = held
    with models.start("chain", slots=1, max_queued=2) as engine, engine.stream(PROMPTS[0]):
        assert entered.wait(30)
        kept = weakref.WeakSet()
        for seed in range(200):
            kept.add(options := Marked(seed=seed))
            engine.stream(PROMPTS[1], options).close()
        del options
        gc.collect()
        assert not kept and engine.load().waiting == 0
        release.set()


def test_an_engine_failure_reaches_every_waiting_caller(models, held, monkeypatch):
    entered, release = held
    with models.start("chain", slots=1) as engine:
        streams = [engine.stream(prompt) for prompt in PROMPTS]
        assert entered.wait(30)
        monkeypatch.setattr(Decoder, "launch", lambda *_: 1 / 0)
        release.set()
        for call in (*(stream.result for stream in streams), lambda: engine.generate("Hi")):
            with pytest.raises(RuntimeError, match="engine has failed"):
                call()


def test_a_dropped_engine_ends_its_thread_and_leaves_torchs_threads_alone(exported):
    from dflash_trt import load

    before = set(threading.enumerate())
    torch.set_num_threads(2)
    try:
        engine = load(exported(), backend="onnxruntime", speculation="chain")
        engine.generate("Hi", Options(max_new_tokens=2))
        seen = [torch.get_num_threads()]
        other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        other.start()
        other.join()
        del engine
        gc.collect()
        assert seen == [2, 2] and not [t for t in set(threading.enumerate()) - before if t.name == "dflash-trt"]
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", ["qwen3", "window"])
def test_with_a_gpus_limits_short_prompts_share_a_step_and_long_ones_take_2048_rows(name, monkeypatch):
    alone = Driver(torch_models(REFERENCE / name, length=2400), PLAIN, prefix_caching=False)
    models = torch_models(REFERENCE / name, slots=6, length=2400, gpu_limits=True)
    cuda.enable_graphs(monkeypatch, models.backend)  # and with them, padding to a few sizes
    driver = Driver(models, prefix_caching=False)
    steps = record_prefills(driver)
    requests = [driver.submit(text(size, size), limit=6) for size in (200, 3, 256, 90, 2300, 70)]
    results = [driver.finish(request) for request in requests]
    assert steps[0] == [200, 3, 256, 90] and sum(map(sum, steps)) == 2919 and len(steps) == 4
    driver.answer(text(1, 2300), limit=1)
    assert steps[-2:] == [[2048], [252]]
    assert [result.token_ids for result in results] == [alone.answer(r.prompt, limit=6).token_ids for r in requests]
