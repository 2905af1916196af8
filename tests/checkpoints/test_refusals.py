"""Every checkpoint runs exactly or is refused by name, and a refusal changes nothing on disk."""

import copy
import errno
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt import DFlashError, export_bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config, drafter_settings, target_settings
from dflash_trt.export import writer
from dflash_trt.models.layers.rope import rope_weights
from tests.support.pairs import PAIRS, REFERENCE, copy_pair, edit_json, edit_tensors, snapshot
from tests.support.strategies import mutated


@pytest.fixture
def pair(tmp_path):
    return copy_pair("qwen3", tmp_path)


def refused(pair, message, model="target", draft="drafter", output="out", **options):
    before = set(pair.rglob("*")), snapshot(pair)
    with pytest.raises(DFlashError, match=message):
        export_bundle(pair / model, pair / draft, pair / output, **{"dtype": "float32"} | options)
    assert (set(pair.rglob("*")), snapshot(pair)) == before


@pytest.mark.parametrize(
    ("side", "changes", "message"),
    [
        ("drafter", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSpark kind"),
        ("drafter", {"dflash_config": {"markov_rank": 256, "markov_head_type": "lstm"}}, "markov_head_type"),
        ("drafter", {"dflash_config": {"projector_type": "domino"}}, "gru_hidden_dim"),
        ("drafter", {"gru_hidden_dim": 64}, "Domino"),
        ("drafter", {"dflash_config": {"attention_sink_bias": True}}, "MiMo"),
        ("drafter", {"architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE"),
        ("drafter", {"speculators_model_type": "eagle3"}, "EAGLE"),
        ("drafter", {"architectures": ["DFlash3DraftModel"]}, "architectures"),
        ("drafter", {"dflash_config": {"new_trick": 1}}, "new_trick"),
        ("drafter", {"dflash_config": {"selector_rank": 8}}, "DFlash2DraftModel"),
        ("drafter", {"dflash_config": {"mask_token_id": ...}}, "mask_token_id"),
        ("drafter", {"dflash_config": {"target_layer_ids": [0, 4]}}, "taps layer 4"),
        ("drafter", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("drafter", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("drafter", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ("drafter", {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ("drafter", {"hidden_size": 128}, "not trained for this target.*hidden size"),
        ("drafter", {"num_target_layers": 36}, "not trained for this target"),
        ("drafter", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("target", {"model_type": "mixtral"}, "mixtral.*not supported"),
        ("target", {"architectures": ["Qwen3ForSequenceClassification"]}, "not supported"),
        ("target", {"quantization_config": {"quant_method": "hqq"}}, "already quantised"),
        ("target", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("target", {"hidden_act": "gelu"}, "hidden_act"),
        ("target", {"vocab_size": 10**12}, "vocab_size"),
    ],
)
def test_configs_are_refused_before_any_weights_are_read(pair, side, changes, message):
    for path in pair.glob("*/model.safetensors"):
        path.unlink()
    edit_json(pair / side, **changes)
    refused(pair, message)


def test_swapped_or_missing_models_and_bad_flags(pair):
    refused(pair, "swapped", model="drafter", draft="target")
    refused(pair, "not a DFlash drafter", draft="target")
    refused(pair, "does not exist", draft="nowhere")
    refused(pair, "is a file", draft="drafter/model.safetensors")
    refused(pair, "trained with", block_size=9)
    refused(pair, "only a hub id", revision="main")
    refused(pair, "not a bundle", output="target")
    refused(pair, "Choose from", dtype="int8")


@pytest.mark.parametrize(
    ("side", "change", "message"),
    [
        ("drafter", lambda t: t.pop("fc.weight"), "`fc.weight` is missing"),
        ("drafter", lambda t: t.update({"markov_head.w": torch.ones(2)}), "`markov_head.w` is not part"),
        ("drafter", lambda t: t.update({"lm_head.weight": torch.ones(272, 64)}), "`lm_head.weight` is not part"),
        ("target", lambda t: t.update({"model.norm.weight": torch.ones(63)}), r"shape \[63\], not \[64\]"),
        ("target", lambda t: t.pop("lm_head.weight"), "`lm_head.weight` is missing"),
        ("target", lambda t: t.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "unquantised"),
        ("target", lambda t: t["model.layers.3.mlp.up_proj.weight"].fill_(torch.nan), "not finite"),
    ],
)
def test_tensors_must_match_exactly(pair, side, change, message):
    edit_tensors(pair / side, change)
    refused(pair, message)


def test_an_overflow_of_float16_is_refused(pair):
    edit_tensors(pair / "drafter", lambda tensors: tensors["layers.0.mlp.down_proj.weight"].fill_(6e4))
    refused(pair, "beyond float16.*bfloat16", dtype="float16")


def test_files_that_are_not_what_they_seem(pair):
    weights, index = pair / "target" / "model.safetensors", pair / "target" / "model.safetensors.index.json"
    whole = weights.read_bytes()
    for content, message in (
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (whole[:-9], "cut off"),
        (b"", "cut off"),
    ):
        weights.write_bytes(content)
        refused(pair, message)
    weights.rename(weights.with_name("pytorch_model.bin"))
    refused(pair, "Pickle")
    (pair / "target" / "link.safetensors").symlink_to(pair / "drafter" / "model.safetensors")
    for name, message in (
        ("model-2.safetensors", "missing the shard"),
        ("../drafter/model.safetensors", "not a path inside"),
        ("link.safetensors", "not a path inside"),
        (str(pair / "drafter" / "model.safetensors"), "not a path inside"),
    ):
        index.write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
        refused(pair, message)
    for text, message in (("[" * 100_000, "nested"), ("{", "not valid JSON"), ("[]", "JSON object")):
        (pair / "target" / "config.json").write_text(text)
        refused(pair, message)


def test_the_working_directory_is_not_replaced(pair, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(DFlashError, match="working directory"):
        export_bundle(pair / "target", pair / "drafter", ".")


def test_added_rope_scaling_keeps_the_base():
    config = json.loads((REFERENCE / "qwen3" / "target" / "config.json").read_text())
    config.pop("rope_theta", None)
    config |= {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    assert target_settings(Config(config, "config")).rope["rope_theta"] == 1e6


def test_a_checkpoints_python_is_never_run(pair):
    (pair / "target" / "custom.py").write_text(f"open({str(pair / 'ran')!r}, 'w')")
    edit_json(pair / "target", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    edit_json(pair / "target" / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.A", "custom.B"]})
    export_bundle(pair / "target", pair / "drafter", pair / "out", dtype="float32")
    assert not (pair / "ran").exists() and not list((pair / "out").rglob("*.py"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_configs_as_windows_saves_them(pair, encoding, exported):
    for path in pair.glob("*/*config.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    export_bundle(pair / "target", pair / "drafter", pair / "out", dtype="float32")
    for name in ("expected.safetensors", "tokenizer/tokenizer.json"):
        assert (pair / "out" / name).read_bytes() == (exported() / name).read_bytes()


def test_a_full_disk(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        refused(pair, "Not enough disk space")

    def fills_up(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "check_graph", fills_up)
    refused(pair, "disk filled up")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("GatedRepoError", "gated.*hf auth login"),
        ("RevisionNotFoundError", "no such revision"),
        ("LocalEntryNotFoundError", "Check the name, the network"),
    ],
)
def test_hub_failures(monkeypatch, kind, message):
    def download(*_, **__):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(DFlashError, match=message):
        Checkpoint("someone/model")


def test_a_hub_revision_pins_every_download(monkeypatch, tmp_path):
    folder, asked = shutil.copytree(REFERENCE / "qwen3" / "drafter", tmp_path / "abc123"), []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: asked.append(revision) or folder / name
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, revision, **__: asked.append(revision))
    checkpoint = Checkpoint("someone/model", "v2")
    assert asked[0] == "v2"
    assert "fc.weight" in checkpoint.shapes and set(asked[1:]) == {"abc123"}


def config_of(name, side):
    return json.loads((REFERENCE / name / side / "config.json").read_text())


def test_both_spellings_of_rope_and_block_size_agree():
    newer = config_of("window", "drafter")
    older = copy.deepcopy(newer)
    rope = older.pop("rope_parameters")
    older |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    older["block_size"] = older["dflash_config"].pop("block_size")
    assert drafter_settings(Config(older, "old")) == drafter_settings(Config(newer, "new"))


@given(st.sampled_from(PAIRS), st.sampled_from(["target", "drafter"]), st.data())
def test_any_config_is_read_as_written_or_refused(name, side, data):
    config = data.draw(mutated(config_of(name, side)))
    try:
        settings = (target_settings if side == "target" else drafter_settings)(Config(config, "config"))
    except DFlashError:
        return
    for ours, theirs in {
        "hidden_size": "hidden_size",
        "layers": "num_hidden_layers",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "norm_epsilon": "rms_norm_eps",
    }.items():
        assert config.get(theirs) in (None, getattr(settings, ours)) and not isinstance(config.get(theirs), bool)
    assert rope_weights(settings)["frequencies"].isfinite().all()
    json.dumps(settings.model_dump(), allow_nan=False)
