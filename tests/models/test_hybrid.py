"""Targets with Gated DeltaNet layers, against the recurrence itself and Transformers with no cache."""

import json
import random
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from dflash_trt import DFlashError, Options, build_engines, export_bundle, load
from dflash_trt.cache.holdings import whole_blocks
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.export.pair import Pair
from dflash_trt.ops.delta import commit
from dflash_trt.train.teacher import Teacher
from tests.support.driving import (
    Cycling,
    Driver,
    assert_is_the_targets,
    assert_the_next_turn_continues,
    state_of,
)
from tests.support.effort import examples
from tests.support.pairs import HYBRID, REFERENCE, copy_pair, edit_json, edit_tensors, models_of, recorded, torch_models
from tests.support.stand_ins import tensorrt, trtllm

PAIR = REFERENCE / HYBRID
TEXT = random.Random(0).choices(range(256), k=300)
PLANS = [PLAIN, Plan(3), Plan(8), Plan(5, branching=True), Plan(24, branching=True)]


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(PAIR / "target").requires_grad_(False)


@pytest.fixture(scope="module", params=["onnxruntime", "torch", "torch with a GPU's limits"])
def models(request, exported):
    if request.param.endswith("limits"):
        return torch_models(PAIR, slots=3, gpu_limits=True)
    return models_of(exported(HYBRID), request.param, max_num_seqs=3)


@settings(max_examples=examples(8))
@given(st.randoms(use_true_random=True))
def test_any_mix_of_prompts_rounds_and_reuse_gives_transformers_logits(models, oracle, rng):
    driver, requests = Driver(models, policy=Cycling(rng.choices(PLANS, k=5))), []
    for _ in range(6):
        earlier = rng.choice([TEXT, [7] * 300, *(request.tokens for request in requests)])
        prompt = earlier[: rng.choice([1, 4, 7, 70, 270, 999])] + rng.choices(range(256), k=rng.choice([1, 40]))
        requests.append(driver.submit(prompt[:440], rng.randint(1, 24), rng.sample(range(256), 12), logprobs=0))
        driver.step(rng.choice([0, 1, 3, 30]))
    for request in requests:
        assert_is_the_targets(oracle, driver.finish(request))


@pytest.mark.parametrize("end", ["stop token", "limit"])
def test_the_next_turn_continues_from_the_last_token_of_the_answer(models, oracle, end):
    assert_the_next_turn_continues(models, oracle, recorded(HYBRID)[1]["prompt_ids"], TEXT[:9], end)


def test_a_turn_that_rewrites_the_last_answer_starts_from_a_saved_point(models, oracle):
    driver = Driver(models)
    driver.answer(TEXT)
    result = driver.answer(TEXT[:-5] + TEXT[:40], logprobs=0)
    assert result.cached_tokens == whole_blocks(len(TEXT) - 32)
    assert_is_the_targets(oracle, result)


def test_the_second_turn_of_a_long_chat_runs_little_of_its_prompt_again(tmp_path):
    pair = copy_pair(HYBRID, tmp_path)
    edit_json(pair / "target", text_config={"max_position_embeddings": 4096})
    driver, first = Driver(torch_models(pair, length=2200)), (TEXT * 7)[:2000]
    driver.answer(first, limit=8)
    second = first[:-4] + TEXT[:100]  # a template has dropped the opening of the thinking, and the answer with it
    assert len(second) - driver.answer(second, limit=1).cached_tokens <= 0.15 * len(second)


def test_a_seed_gives_the_same_text_with_any_plan(models):
    prompt, options = recorded(HYBRID)[0]["prompt_ids"], {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    plain, mixed = (Driver(models, policy=Cycling(plans)).answer(prompt, **options) for plans in ([PLAIN], PLANS))
    assert plain.token_ids == mixed.token_ids != recorded(HYBRID)[0]["token_ids"][: len(plain.token_ids)]


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("float32", "int4"), ("float16", None)])
def test_verify_finds_no_fault(exported, run, dtype, quantize):
    folder = exported(HYBRID, dtype, quantize=quantize) if quantize or dtype != "float32" else exported(HYBRID)
    assert "stored results are from Transformers" in run("verify", folder).output


def test_verify_in_half_precision_finds_a_commit_that_loses_the_memory(exported, run, monkeypatch):
    folder = exported(HYBRID, "float16", quantize=None)
    monkeypatch.setattr(commit, "_write_ssm_state", lambda *_: None)
    assert "taps off by" in run("verify", folder, status=1).output


def test_quantised_text_is_the_same_with_and_without_drafts(exported):
    folder, texts = exported(HYBRID, "float32", quantize="int4"), []
    for speculation in ("off", "tree"):
        with load(folder, speculation=speculation) as engine:
            texts.append([engine.generate(row["prompt"], Options(max_new_tokens=48)).text for row in recorded(HYBRID)])
    assert texts[0] == texts[1]


def test_inspect_counts_the_recurrent_state(exported, run):
    decoder = torch_models(PAIR, gpu_limits=True).decoder()
    held = sum(tensor.nbytes for model in (decoder.target, decoder.drafter) for tensor in state_of(model, 0))
    assert json.loads(run("inspect", exported(HYBRID), "--json").stdout)["memory"]["caches_bytes"] == held


def test_the_text_model_saved_by_itself(oracle, tmp_path):
    pair = copy_pair(HYBRID, tmp_path)
    oracle.save_pretrained(pair / "target")
    assert json.loads((pair / "target" / "config.json").read_text())["model_type"] == "qwen3_5_text"
    row = recorded(HYBRID)[0]
    assert Driver(torch_models(pair)).answer(row["prompt_ids"], limit=48).token_ids == row["token_ids"]


def test_a_config_and_tensors_as_on_the_hub(tmp_path):
    """With a prediction module, notes for other engines, tied tables and YaRN from the model card."""
    pair = copy_pair(HYBRID, tmp_path)
    rope = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 512}
    rope |= {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"attn_output_gate": True, "full_attention_interval": 4, "layer_types": ..., "mamba_ssm_dtype": "float32"}
    text |= {"mtp_num_hidden_layers": 1, "mlp_only_layers": [], "rope_parameters": rope, "tie_word_embeddings": True}
    edit_json(pair / "target", text_config=text, tie_word_embeddings=True)
    edit_tensors(pair / "target", lambda tensors: tensors.update({"mtp.fc.weight": tensors.pop("lm_head.weight")}))
    result = Driver(torch_models(pair)).answer(TEXT[:90], limit=12, logprobs=0)
    assert_is_the_targets(AutoModelForCausalLM.from_pretrained(pair / "target").requires_grad_(False), result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"linear_num_key_heads": 3}, "should divide `linear_num_value_heads`"),
        ({"layer_types": ["full_attention"]}, "an entry for each of the 4 layers"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "even number"),
        ({"num_experts": 8}, "`num_experts` may change the computation"),
        ({"quantization_config": {"quant_method": "hqq"}}, "already quantised"),
    ],
)
def test_other_computations_are_refused_from_the_config(tmp_path, change, message):
    pair = copy_pair(HYBRID, tmp_path)
    edit_json(pair / "target", text_config=change)
    (pair / "target" / "model.safetensors").unlink()
    with pytest.raises(DFlashError, match=message):
        export_bundle(pair / "target", pair / "drafter", pair / "bundle")


def test_the_teacher_gives_the_recorded_answers():
    pair, rows = Pair(PAIR / "target", PAIR / "drafter"), recorded(HYBRID)
    teacher = Teacher(TargetWeights(pair.model, pair.target), pair.target, (0, 2), torch.float32, torch.device("cpu"))
    stop = rows[0]["token_ids"][5]  # so that slots move up as answers end
    for example, row in zip(teacher.answer([r["prompt_ids"] for r in rows], 48, (stop,), False), rows, strict=True):
        size = row["token_ids"].index(stop) + 1 if stop in row["token_ids"] else 48
        assert example.tokens.tolist() == row["prompt_ids"] + row["token_ids"][:size]


@pytest.mark.exhaustive
def test_tensorrt_llm_refuses_it(own_bundle, monkeypatch):
    tensorrt.install(monkeypatch)
    trtllm.install(monkeypatch)
    with pytest.raises(DFlashError, match=r"recurrent layers.*tensorrt"):
        build_engines(own_bundle(HYBRID, dtype="float16", quantize=None), target_backend="trtllm")


def test_it_builds_with_tensorrt_rtx(exported, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    folder = shutil.copytree(exported(HYBRID, "bfloat16", quantize="int4"), tmp_path / "bundle")
    assert (build_engines(folder, sm=89, max_num_seqs=2) / "target.engine").exists()
