"""Whole paths on the device at hand. On a CPU they run too, so that they are known to work before a GPU is rented."""

import json
import random
from contextlib import closing

import pytest
import torch

from dflash_trt import Options, build_engines
from dflash_trt.base.device import CPU, find_gpu, gpu_count
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shards import sharded
from dflash_trt.cache.host import PIECE_BYTES, Offloader
from dflash_trt.engines.library import FULL, installed_flavours
from dflash_trt.runtime import scheduler
from dflash_trt.verify.checks import findings
from tests.support import device_checks
from tests.support.pairs import HYBRID, REFERENCE, models_of, recorded
from tests.support.serving import serving

GPU = find_gpu()
pytestmark = pytest.mark.gpu
needs_a_gpu = pytest.mark.skipif(not GPU, reason="there is no GPU")
KINDS = [
    (HYBRID, {"dtype": "bfloat16", "quantize": "int4"}, "int8"),
    ("qwen3", {"dtype": "bfloat16"}, "auto"),
    ("qwen3", {"dtype": "float16"}, "auto"),
    ("qwen3", {"dtype": "float32"}, "auto"),
]


@pytest.fixture(autouse=True)
def _with_our_kernels(monkeypatch):
    device_checks.prefer_our_kernels(monkeypatch)


def assert_verifies(folder, backend, kv_cache_dtype):
    """Its last check holds captured rounds against those that are launched kernel by kernel."""
    models = models_of(folder, backend, max_num_seqs=2, kv_cache_dtype=kv_cache_dtype)
    found = findings(Bundle.open(folder), models)
    assert found[-1].check == "CUDA graphs on and off" and found[-1].verdict != "fault", found
    device_checks.assert_runs_our_kernels(models.backend)


@needs_a_gpu
@pytest.mark.parametrize(("name", "options", "kv_cache_dtype"), KINDS)
def test_torch_verifies(exported, name, options, kv_cache_dtype):
    assert_verifies(exported(name, **options), "torch", kv_cache_dtype)


@needs_a_gpu
@pytest.mark.parametrize("kv_inject", ["plugin", "native"])
@pytest.mark.parametrize(("name", "options", "kv_cache_dtype"), KINDS)
def test_tensorrt_verifies(own_bundle, name, options, kv_cache_dtype, kv_inject):
    if not device_checks.can_build_for_this_gpu() or (kv_inject == "plugin" and FULL not in installed_flavours()):
        pytest.skip(f"no TensorRT for this GPU and {kv_inject} KV injection is installed")
    folder, kv_cache_dtype = own_bundle(name, **options), kv_cache_dtype if kv_inject == "plugin" else "auto"
    build_engines(folder, max_num_seqs=2, kv_inject=kv_inject, kv_cache_dtype=kv_cache_dtype)
    assert_verifies(folder, "tensorrt", kv_cache_dtype)


def test_state_comes_back_from_the_host_bit_for_bit_though_it_is_overwritten_at_once():
    device = GPU.device if GPU else CPU
    state = torch.randn(2, 3 * PIECE_BYTES // 4 + 6, device=device).bfloat16()
    offloader, views, expected = Offloader(device), [state[0], state[1, ::2]], state.clone()
    copy = offloader.save(views)
    state[0], state[1, ::2] = 0, 0
    offloader.restore(views, copy)
    assert torch.equal(state, expected)


def test_the_pool_and_the_host_tier_give_the_answers_of_lone_requests(exported):
    models = models_of(exported(HYBRID), "torch", 400, 3, max_total_tokens=400)
    prompts = [random.Random(seed).choices(range(256), k=length) for seed, length in enumerate((300, 120, 120, 120))]
    options = Options(max_new_tokens=60, ignore_eos=True)
    with models.start("tree") as engine:
        results = [engine.generate(prompts[0], options), *engine.generate_many(prompts[1:], options)]
        results.append(engine.generate(prompts[0] + results[0].token_ids[:20], options))
        assert engine.load().preemptions > 0 and engine.load().hits["host"] > 200
    with models.start("off", prefix_caching=False) as alone:
        assert all(result.token_ids == alone.generate(result.prompt_ids, options).token_ids for result in results)
    device_checks.assert_runs_our_kernels(models.backend)


def test_overlapped_rounds_and_captured_prefills_give_the_answers_of_lone_requests(exported, monkeypatch):
    monkeypatch.setattr(scheduler, "OVERLAPPED_FROM", 2)
    monkeypatch.setattr(scheduler, "is_gpu", lambda device: True)
    models = models_of(exported(HYBRID), "torch", 200, 4)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (9, 100, 20, 31, 5, 70, 12)]
    options = [Options(max_new_tokens=limit, ignore_eos=True) for limit in (40, 3, 30, 9, 25, 1, 12)]
    with models.start("tree", serving=True) as engine:
        results = [stream.result() for stream in list(map(engine.stream, prompts, options))]
    with models.start("off", prefix_caching=False) as alone:
        expected = list(map(alone.generate, prompts, options))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    device_checks.assert_runs_our_kernels(models.backend)


def test_the_server_gives_the_recorded_answer(exported):
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        pytest.importorskip(package)
    row = recorded(HYBRID)[0]
    with serving(exported(HYBRID), "--backend", "torch", "--max-num-seqs", 2, patience=300) as server:
        reply = json.loads(server.fetch("/v1/completions", {"prompt": row["prompt_ids"], "max_tokens": 48})[1])
        expected = json.loads(server.fetch("/detokenize", {"tokens": [t for t in row["token_ids"] if t < 256]})[1])
        assert reply["choices"][0]["text"] == expected["prompt"] and "Going on with" not in server.log.read_text()


def test_training_lowers_the_loss(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"What is {number} squared?\n" for number in range(40)))
    files = (
        "--model",
        REFERENCE / "qwen3" / "target",
        "--prompts",
        tmp_path / "prompts.txt",
        "--output",
        tmp_path / "d",
    )
    run("train", *files, "--max-new-tokens", 24, "--block-size", 4, "--layers", 1, "--epochs", 4)
    losses = json.loads((tmp_path / "d" / "training.json").read_text())["losses"]
    assert sum(losses[-4:]) < 0.95 * sum(losses[:4])


@pytest.mark.skipif(gpu_count() < 2, reason="NCCL needs two GPUs")
def test_two_gpus_give_the_recorded_rounds(exported):
    models = models_of(sharded(Bundle.open(exported(HYBRID)), 2), "torch", 256, 3)
    with closing(models.backend):
        device_checks.check_recorded_rounds(models, HYBRID)
