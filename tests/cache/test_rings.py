"""Sliding windows kept in rings, against Transformers with no cache."""

import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from dflash_trt import build_engines, export_bundle
from dflash_trt.cache.holdings import whole_blocks
from dflash_trt.decode.plan import PLAIN, Plan
from tests.support.driving import (
    Cycling,
    Driver,
    assert_is_the_targets,
    assert_the_next_turn_continues,
    record_drafts,
    state_of,
)
from tests.support.effort import examples
from tests.support.pairs import authors_run, copy_pair, edit_json, models_of, recorded, torch_models
from tests.support.stand_ins import cuda, tensorrt

WINDOW = 6
TEXT = random.Random(0).choices(range(256), k=300)
PLANS = [PLAIN, Plan(3), Plan(8), Plan(5, branching=True), Plan(24, branching=True)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The `window` pair, with a window in two of the target's layers too. It is shorter than a block."""
    folder = copy_pair("window", tmp_path_factory.mktemp("rings"))
    kinds = ["sliding_attention", "full_attention"] * 2
    edit_json(folder / "target", use_sliding_window=True, sliding_window=WINDOW, layer_types=kinds)
    export_bundle(folder / "target", folder / "drafter", folder / "bundle", dtype="float32")
    return folder


@pytest.fixture(scope="module")
def oracle(pair):
    return AutoModelForCausalLM.from_pretrained(pair / "target").requires_grad_(False)


@pytest.fixture(scope="module", params=["onnxruntime", "torch"])
def models(request, pair):
    return models_of(pair / "bundle", request.param, max_num_seqs=3)


@settings(max_examples=examples(12))
@given(st.randoms(use_true_random=True))
def test_any_mix_of_prompts_rounds_and_reuse_gives_transformers_logits(models, oracle, rng):
    driver, requests = Driver(models, policy=Cycling(rng.choices(PLANS, k=5))), []
    for _ in range(6):
        earlier = rng.choice([TEXT, *(request.tokens for request in requests)])
        prompt = earlier[: rng.choice([1, 4, 7, 70, 270, 999])] + rng.choices(range(256), k=rng.choice([1, 40]))
        requests.append(driver.submit(prompt[:440], rng.randint(1, 24), rng.sample(range(256), 12), logprobs=0))
        driver.step(rng.choice([0, 1, 3, 30]))
    for request in requests:
        assert_is_the_targets(oracle, driver.finish(request))


def test_the_drafters_ring_gives_the_authors_rounds(models, pair):
    result = Driver(models).answer(TEXT[:270], limit=40)
    tokens, rounds, _ = authors_run(pair, TEXT[:270], 48)
    assert result.token_ids == tokens[:40] and result.rounds[:-1] == rounds[: len(result.rounds) - 1]


@pytest.mark.parametrize("end", ["stop token", "limit"])
def test_rows_past_the_end_of_an_answer_leave_no_trace(models, oracle, end):
    """So the next turn continues from the ring as it stands, and runs none of the last turn again."""
    assert_the_next_turn_continues(models, oracle, recorded("window")[1]["prompt_ids"], TEXT[:9], end)


def test_a_turn_that_rewrites_the_last_answer_starts_from_a_saved_point(models, oracle):
    driver, cold = Driver(models), Driver(models)
    driver.answer(TEXT)
    turn = TEXT[:-5] + TEXT[:40]
    seen, expected = record_drafts(driver.decoder.drafter), record_drafts(cold.decoder.drafter)
    result = driver.answer(turn, logprobs=0)
    cold.answer(turn)
    assert result.cached_tokens == whole_blocks(len(TEXT) - 32)
    assert_is_the_targets(oracle, result)
    torch.testing.assert_close(seen[0], expected[0], atol=2e-4, rtol=1e-4)


def test_a_rings_memory_does_not_grow_with_the_context(pair, run, tmp_path):
    def sizes(length):
        decoder = models_of(pair / "bundle", "onnxruntime", length).decoder()
        return [tensor.nbytes for model in (decoder.target, decoder.drafter) for tensor in state_of(model, 0)]

    layers = [
        layer for model in json.loads((pair / "bundle/manifest.json").read_text())["state"].values() for layer in model
    ]
    assert [layer["kind"] for layer in layers] == ["ring", "cache"] * 3
    short, long = sizes(320), sizes(512)
    assert [a == b for a, b in zip(short[::2], long[::2], strict=True)] == [True, False] * 3
    on_a_gpu = torch_models(pair, gpu_limits=True).decoder()
    assert json.loads(run("inspect", pair / "bundle", "--json").stdout)["memory"]["caches_bytes"] == sum(
        tensor.nbytes for model in (on_a_gpu.target, on_a_gpu.drafter) for tensor in state_of(model, 0)
    )


def test_rings_in_engines_and_cuda_graphs(pair, oracle, monkeypatch):
    tensorrt.install(monkeypatch)
    build_engines(pair / "bundle", kv_inject="native", max_num_seqs=2)
    models = models_of(pair / "bundle", "tensorrt", max_num_seqs=2)
    cuda.enable_graphs(monkeypatch, models.backend)
    driver = Driver(models, policy=Cycling(PLANS))
    for request in [driver.submit(TEXT[:size], logprobs=0) for size in (3, 300, 40)]:
        assert_is_the_targets(oracle, driver.finish(request))
    assert not models.backend.runner.failed_stages


@pytest.mark.exhaustive
def test_rings_build_with_tensorrt_rtx(pair):
    pytest.importorskip("tensorrt_rtx")
    assert (build_engines(pair / "bundle", sm=89, max_num_seqs=2) / "target.engine").exists()
