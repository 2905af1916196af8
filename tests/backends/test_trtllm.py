"""The TensorRT-LLM target, from its build to its rounds, against a strict stand-in."""

import os
import shutil
from functools import cache

import pytest
import torch

from dflash_trt import DFlashError, Options, build_engines, export_bundle, load
from dflash_trt.backends.trtllm import build as trt_llm
from dflash_trt.backends.trtllm import library as release
from tests.support.driving import Driver, same_answer
from tests.support.pairs import PAIRS, copy_pair, edit_json, edit_tensors, models_of, recorded
from tests.support.stand_ins import tensorrt, trtllm

OPTIONS = {"target_backend": "trtllm", "kv_inject": "native", "max_model_len": 400, "max_num_seqs": 3}


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    tensorrt.install(monkeypatch)
    trtllm.install(monkeypatch)
    monkeypatch.setattr(trt_llm, "_HEAD_SIZES", (16, *trt_llm._HEAD_SIZES))  # the stand-in can run the Llama pair


@pytest.fixture(scope="module")
def built_once(exported, tmp_path_factory):
    @cache
    def build(name):
        folder = shutil.copytree(exported(name, "float16"), tmp_path_factory.mktemp(name) / "bundle")
        return folder, build_engines(folder, **OPTIONS).relative_to(folder)

    return build


@pytest.fixture
def built(built_once, tmp_path):
    def copy(name="qwen3"):
        folder, engines = built_once(name)
        return shutil.copytree(folder, tmp_path / "built"), tmp_path / "built" / engines

    return copy


def opened(folder):
    return models_of(folder, "trtllm", max_num_seqs=3)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.exhaustive(but=["qwen3"])
def test_recorded_tokens_and_rounds_in_a_ragged_batch(built, name):
    driver, rows = Driver(opened(built(name)[0])), recorded(name)
    requests, exact = [driver.submit(row["prompt_ids"], limit=48, logprobs=2) for row in rows], 0
    for result, row in zip(map(driver.finish, requests), rows, strict=True):
        differing = [
            entry for entry, token in zip(result.logprobs, row["token_ids"], strict=True) if entry.top[0][0] != token
        ]
        assert all(entry.top[0][1] - entry.top[1][1] < 0.05 for entry in differing[:1])
        exact += not differing and result.rounds[: len(row["rounds"])] == row["rounds"]
    assert exact >= len(rows) - 1  # float16 may flip a near-tie


def test_chunked_prefill_prefix_reuse_and_the_end_of_the_cache(built):
    models, prompt = opened(built()[0]), list(range(1, 200)) * 2
    driver = Driver(models)
    driver.answer(prompt[:300], limit=4)
    warm, beside = driver.submit(prompt[:390], limit=10), driver.submit(prompt[:270], limit=20)
    assert driver.finish(warm).cached_tokens == 288 and driver.finish(beside).cached_tokens == 256
    for request in (beside, warm):
        assert same_answer(driver.finish(request), Driver(models).answer(request.prompt, limit=request.answer.limit))


def test_auto_uses_chains_and_trees_are_refused(built, monkeypatch):
    folder = built()[0]
    with monkeypatch.context() as patch:  # the first load times rounds over caches of zeros
        patch.setattr(trtllm.Session, "allows_blank_rows", True)
        load(folder).close()
    with load(folder) as engine:
        assert engine.backend.startswith("trtllm")
        assert engine.generate("Hi", Options(max_new_tokens=12)).token_ids == recorded("qwen3")[0]["token_ids"][:12]
    with pytest.raises(DFlashError, match="cannot verify trees"):
        load(folder, speculation="tree")


def test_the_build_corrects_rope_the_norms_and_a_last_tap(tmp_path):
    """Each of them would fail the check that follows a build."""
    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "target", rope_parameters={"rope_theta": 300.0})
    edit_json(pair / "drafter", dflash_config={"target_layer_ids": [3, 0]})
    edit_tensors(pair / "target", lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"].mul_(2e-3))
    folder = export_bundle(pair / "target", pair / "drafter", pair / "bundle", dtype="float16")
    moved = (pair / "target").rename(pair / "moved")
    with pytest.raises(DFlashError, match="name it with --model"):
        build_engines(folder, **OPTIONS)
    build_engines(folder, model=moved, **OPTIONS)
    session = trtllm.Session.last
    assert session.settings.rope["rope_theta"] == 300 and session.norms[0] == {"q": 1e-6, "k": 1e-6}
    assert session.taps == {"dflash_taps": ([(3, True), (0, False)], "float16")}


@pytest.mark.parametrize(
    ("name", "change", "rule"),
    [
        ("host_past_key_value_lengths", lambda x: x - 1, "past lengths"),
        ("host_kv_cache_block_offsets", lambda x: x + 8, "host copy"),
        ("host_context_progress", lambda x: x + 1, "progress"),
        ("host_request_types", lambda x: x.long(), "type of"),
        ("host_kv_cache_pool_pointers", lambda x: x + 64, "pool address"),
        ("input_ids", torch.clone, "memory of"),
        ("last_token_ids", lambda x: x.zero_(), "count from 1"),
    ],
)
def test_the_stand_in_is_strict(built, name, change, rule):
    target = opened(built()[0]).decoder().target
    inputs = target._inputs(slice(1), [0], torch.tensor([[1, 2]]))
    with pytest.raises(AssertionError, match=rule):
        target._run(inputs | {name: change(inputs[name])})


def test_an_engine_with_other_tensors_or_settings_is_refused(built, monkeypatch):
    folder, engines = built()
    with monkeypatch.context() as patch:
        patch.setitem(trtllm.INPUTS, "spec_decoding_use", (torch.int32, 1))
        with pytest.raises(DFlashError, match="`spec_decoding_use`"):
            load(folder, backend="trtllm")
    config = engines / "trtllm" / "config.json"
    config.write_text(config.read_text().replace('"use_paged_context_fmha": true', '"use_paged_context_fmha":false'))
    monkeypatch.setattr("dflash_trt.bundle.engine_sets.changed_files", lambda *_: [])  # as if it was built so
    with pytest.raises(DFlashError, match=r"use_paged_context_fmha` is False.*build"):
        load(folder, backend="trtllm")


def test_another_release_and_float32_are_refused(own_bundle, exported, monkeypatch):
    with pytest.raises(DFlashError, match="float16 or bfloat16"):
        build_engines(exported(), **OPTIONS)
    trtllm.install(monkeypatch, "1.3.0")
    folder = own_bundle(dtype="float16")
    for call in (lambda: build_engines(folder, **OPTIONS), lambda: load(folder, backend="trtllm")):
        with pytest.raises(DFlashError, match=r"is 1\.3\.0, and 1\.2\.1 is needed, since"):
            call()


@pytest.mark.parametrize(
    ("name", "field", "part"), [("qwen3", "attention_bias", "self_attn"), ("llama", "mlp_bias", "mlp")]
)
@pytest.mark.exhaustive(but=["llama-mlp_bias-mlp"])
def test_biases_that_the_library_drops_are_refused(tmp_path, monkeypatch, name, field, part):
    def add_biases(tensors):
        matrices = [name for name in tensors if f".{part}." in name and name.endswith("proj.weight")]
        tensors.update({name.replace("weight", "bias"): torch.full((len(tensors[name]),), 0.3) for name in matrices})

    pair = copy_pair(name, tmp_path)
    edit_json(pair / "target", **{field: True})
    edit_tensors(pair / "target", add_biases)
    folder = export_bundle(pair / "target", pair / "drafter", pair / "bundle", dtype="float16")
    with pytest.raises(DFlashError, match=r"TensorRT-LLM does not compute .*biases.*--target-backend tensorrt"):
        build_engines(folder, **OPTIONS)
    monkeypatch.setattr(trt_llm, "_miscomputed", lambda settings: None)
    with pytest.raises(DFlashError, match="compute the wrong thing"):
        build_engines(folder, **OPTIONS)


def test_a_head_size_or_a_path_that_the_library_cannot_take(own_bundle, monkeypatch, tmp_path):
    monkeypatch.setattr(trt_llm, "_HEAD_SIZES", trt_llm._HEAD_SIZES[1:])
    with pytest.raises(DFlashError, match="heads of 16"):
        build_engines(own_bundle("llama", dtype="float16"), **OPTIONS)
    (tmp_path / "Sevila").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "Sevila"))
    with pytest.raises(DFlashError, match=r"`vila`.*TMPDIR"):
        build_engines(own_bundle(dtype="float16"), **OPTIONS)


def test_a_config_is_respelled_for_the_library(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "target", hidden_act="swish", architectures=...)
    assert build_engines(
        export_bundle(pair / "target", pair / "drafter", pair / "b", dtype="float16"), **OPTIONS
    ).exists()


def test_a_missing_mpi_library_and_the_wrong_torch_are_explained(monkeypatch):
    def no_mpi(name):
        assert os.environ["TLLM_LOG_LEVEL"] == "WARNING"
        raise RuntimeError("cannot load MPI library")

    monkeypatch.setattr(release, "import_module", no_mpi)
    with pytest.raises(DFlashError, match="CUDA and MPI libraries"):
        release.import_trtllm()
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "torch for CUDA 13" in release.trtllm_obstacle()
