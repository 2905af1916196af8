"""What the reference pairs do not cover of Granite, Gemma 4, Muse Glimmer and gpt-oss."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_trt import DFlashError, build_engines, export_bundle
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.checkpoints.config import Config, target_settings
from tests.support.driving import Driver, assert_is_the_targets, assert_the_next_turn_continues
from tests.support.pairs import REFERENCE, SPARSE, WITH_WINDOWS, copy_pair, edit_json, models_of, recorded, torch_models

PROMPT = recorded("gemma4")[-1]["prompt_ids"]
SIZES = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "eos_token_id": 258}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
# In the spelling of the hub's 26B-A4B.
GEMMA = {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA |= {"hidden_size_per_layer_input": 0, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


def config_of(name):
    return json.loads((REFERENCE / name / "target" / "config.json").read_text())


@pytest.mark.parametrize(("family", "fields"), [("granitemoe", GRANITE), ("gemma4_text", GEMMA)])
def test_a_random_target_equals_transformers(tmp_path, family, fields):
    torch.manual_seed(0)
    oracle = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **fields)).requires_grad_(False)
    for vector in (weight for weight in oracle.state_dict().values() if weight.dim() == 1):
        vector.uniform_(0.5, 1.5)
    target = copy_pair("gemma4", tmp_path) / "target"
    oracle.save_pretrained(target)
    edit_json(target, per_layer_config=..., **fields)

    bundle = Bundle.open(export_bundle(target, None, tmp_path / "b", dtype="float32"))
    for backend in ("onnxruntime", "torch"):
        assert_is_the_targets(oracle, Driver(models_of(bundle, backend)).answer(PROMPT, limit=12, logprobs=0))


def test_gemmas_drafter_takes_the_targets_embedding_scale(tmp_path):
    pair, row = copy_pair("gemma4", tmp_path), recorded("gemma4")[0]
    edit_json(pair / "drafter", dflash_config={"input_embedding_scale": ...})
    assert Driver(torch_models(pair)).answer(row["prompt_ids"], limit=48).rounds[: len(row["rounds"])] == row["rounds"]


def test_the_next_turn_continues_from_rings_beside_sinks():
    oracle = AutoModelForCausalLM.from_pretrained(REFERENCE / "gpt_oss" / "target").requires_grad_(False)
    assert_the_next_turn_continues(torch_models(REFERENCE / "gpt_oss"), oracle, PROMPT, [7, 8, 9], "limit")


@pytest.mark.parametrize("name", [*WITH_WINDOWS, SPARSE])
def test_verify_bench_and_train(exported, run, tmp_path, name):
    folder, prompts = exported(name), REFERENCE / name / "expected.jsonl"
    assert "stored results are from Transformers" in run("verify", folder).stdout
    flags = ("--max-new-tokens", 8, "--speculation", "chain", "--baselines", "transformers", "--json")
    arms = json.loads(run("bench", folder, "--prompts", prompts, *flags).stdout)["sets"]["expected"]
    assert arms["Transformers"]["same_output"] == 4

    flags = ("--max-new-tokens", 8, "--epochs", 1, "--layers", 1, "--block-size", 4, "--output", tmp_path / "d")
    run("train", "--model", REFERENCE / name / "target", "--prompts", prompts, *flags)
    assert '"drafter"' in run("inspect", REFERENCE / name / "target", "--draft", tmp_path / "d", "--json").stdout


@pytest.mark.parametrize("name", [*WITH_WINDOWS, "qwen3_5_moe", "qwen3_next"])
@pytest.mark.exhaustive(but=["qwen3_5_moe"])
def test_they_build_with_tensorrt_rtx(tmp_path, name):
    """Their drafters are of kinds that other tests build."""
    pytest.importorskip("tensorrt_rtx")
    folder = export_bundle(REFERENCE / name / "target", None, tmp_path / "b", dtype="bfloat16")
    assert (build_engines(folder, sm=89, max_num_seqs=1) / "target.engine").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"hidden_size_per_layer_input": None}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 32}}}, "change no others"),
        ("muse_glimmer", {"layer_rope_theta": [1e4] * 4}, "layer_rope_theta"),
        ("muse_glimmer", {"layer_types": ["full_attention"]}, "each of the 4 layers"),
    ],
)
def test_refusals_from_the_config(name, change, message):
    values = config_of(name)
    values["text_config"] |= change
    with pytest.raises(DFlashError, match=message):
        target_settings(Config(values, name))
