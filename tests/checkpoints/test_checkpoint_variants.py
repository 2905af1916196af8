"""Checkpoints as other tools and fine-tunes leave them. Each is made from a reference pair, whose results it keeps."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_trt import DFlashError, export_bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config, drafter_settings, target_settings
from dflash_trt.checkpoints.known import known_drafters
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.export.pair import Pair
from tests.models.test_families import GEMMA, SIZES
from tests.support.device_checks import check_recorded_rounds
from tests.support.driving import Driver
from tests.support.pairs import REFERENCE, copy_pair, edit_json, edit_tensors, models_of, recorded, torch_models


@pytest.fixture
def pair(tmp_path):
    return copy_pair("qwen3", tmp_path)


def gives_its_recorded_rounds(pair):
    row = recorded(pair.name)[0]
    result = Driver(torch_models(pair)).answer(row["prompt_ids"], limit=48)
    return (result.token_ids, result.rounds[: len(row["rounds"])]) == (row["token_ids"], row["rounds"])


def test_of_old_and_new_weights_those_that_transformers_loads_are_taken(pair):
    from transformers import AutoModelForCausalLM

    target, name = pair / "target", "model.norm.weight"
    tensors = load_file(target / "model.safetensors")

    def both_load(expected):
        theirs = AutoModelForCausalLM.from_pretrained(target).state_dict()[name]
        return torch.equal(theirs, expected) and torch.equal(Pair(target, None).model.tensor(name), expected)

    save_file(tensors | {name: -tensors[name]}, target / "model-00001-of-00001.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    assert both_load(tensors[name])
    edit_json(target, transformers_weights="model.safetensors.index.json")
    assert both_load(-tensors[name])
    (target / "adapter_config.json").write_text("{}")
    with pytest.raises(DFlashError, match="LoRA adapter"):
        Pair(target, None)


def test_a_drafters_own_mask_embedding_is_used_and_never_run(pair):
    path, row = pair / "drafter" / "mask_embedding.pt", load_file(pair / "target" / "model.safetensors")
    edit_json(pair / "drafter", dflash_config={"mask_token_id": 271})
    assert not gives_its_recorded_rounds(pair)
    torch.save({"mask_token_id": 271, "embedding": row["model.embed_tokens.weight"][259].clone()}, path)
    assert gives_its_recorded_rounds(pair)

    class Code:
        def __reduce__(self):
            return open, (str(pair / "ran"), "w")

    for write, message in (
        (lambda: torch.save({"mask_token_id": 5, "embedding": torch.ones(64)}, path), "mask token 271"),
        (lambda: path.write_bytes(pickle.dumps(Code(), 2)), "more than tensors"),
    ):
        write()
        with pytest.raises(DFlashError, match=message):
            torch_models(pair)
    assert not (pair / "ran").exists()


@pytest.mark.parametrize("name", ["rope_theta", "block_size"])
def test_a_guess_about_a_drafter_is_told(pair, caplog, name):
    Pair(pair / "target", pair / "drafter")
    assert not caplog.text
    edit_json(pair / "drafter", **{name: ...})
    Pair(pair / "target", pair / "drafter")
    assert f"does not state `{name}`" in caplog.text


def test_the_tokenizers_end_token_stops_an_answer(pair):
    edit_json(pair / "target" / "generation_config.json", eos_token_id=256)
    assert Pair(pair / "target", None).stop_token_ids == (256, 258)


def resize(pair, size):
    """New tokens get logits of zero, which are never the largest."""

    def change(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, size - len(tensors[name])))

    edit_tensors(pair / "target", change)
    edit_json(pair / "target", vocab_size=size)


@pytest.mark.parametrize("name", ["qwen3", "dflash2", "dspark"])
def test_a_resized_vocabulary_keeps_its_drafter(tmp_path, caplog, name):
    resize(pair := copy_pair(name, tmp_path), 288)
    assert gives_its_recorded_rounds(pair) and "resized" in caplog.text


def test_a_resized_vocabulary_is_trained_for_unless_it_lost_the_mask_token(tmp_path, run):
    resize(pair := copy_pair("dflash2", tmp_path), 288)
    (prompts := tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    flags = ("--model", pair / "target", "--prompts", prompts, "--max-new-tokens", 12, "--epochs", 1)
    run("train", *flags, "--init", pair / "drafter", "--output", tmp_path / "out")
    assert len(Pair(pair / "target", tmp_path / "out").tables()["successor_codebook"]) == 288
    resize(pair, 259)
    with pytest.raises(DFlashError, match="drops the drafter's mask token"):
        torch_models(pair)


def test_dflash2_as_modelopt_and_speculators_save_it(tmp_path):
    pair = copy_pair("dflash2", tmp_path)
    config = json.loads((path := pair / "drafter" / "config.json").read_text())
    edit_json(path, dflash_config={"projector_type": "dflash2", "causal": False}, is_causal=False)
    assert gives_its_recorded_rounds(pair)
    own, labels = config.pop("dflash_config"), {"architectures": config.pop("architectures")}
    labels |= {"speculators_model_type": "dflash2", "draft_vocab_size": 272, "sample_from_anchor": False}
    taps = [layer + 1 for layer in own.pop("target_layer_ids")]
    path.write_text(json.dumps(labels | own | {"transformer_layer_config": config, "aux_hidden_state_layer_ids": taps}))
    assert gives_its_recorded_rounds(pair)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("qwen3", "Qwen3DFlashDraftModel"), ("dflash2", "Qwen3DFlash2DraftModel"), ("domino", "Qwen3DFlashDraftModel")],
)
def test_drafters_as_nemo_automodel_names_them(tmp_path, name, architecture):
    pair = copy_pair(name, tmp_path)
    edit_json(pair / "drafter", architectures=[architecture])
    assert gives_its_recorded_rounds(pair)


def test_modelopts_window_is_on_every_layer_and_not_causal(pair):
    config = json.loads((pair / "drafter" / "config.json").read_text())
    config["dflash_config"] |= {"use_swa": True, "swa_window_size": 16, "projector_type": "dflash"}
    assert [(mask.causal, mask.window) for mask in drafter_settings(Config(config, "c")).masks] == [(False, 16)] * 2


@pytest.mark.parametrize("switch", [..., False])
def test_a_layer_that_is_said_to_slide_keeps_its_window_without_the_switch(tmp_path, switch):
    pair = copy_pair("window", tmp_path)
    edit_json(pair / "drafter", use_sliding_window=switch)
    check_recorded_rounds(torch_models(pair), "window")


def test_the_notes_of_a_drafters_trainer_are_ignored(tmp_path):
    notes = {"training_mode": "vp_drafter", "prefix_weight_base": 0.9, "loss_type": "dpace", "dpace_alpha": 0.5}
    notes |= {"max_total_anchors": 512, "use_fused_linear_ce": True, "dflash_self_logit_distillation": True}
    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "drafter", dflash_config=notes, attention_backend="flex_attention", l1_loss_scale=0.9)
    check_recorded_rounds(torch_models(pair), "qwen3", slice(1))


def test_a_text_only_copy_may_keep_the_multimodal_architecture():
    values = json.loads((REFERENCE / "qwen3_5_moe" / "target" / "config.json").read_text())
    text_only = values["text_config"] | {"architectures": values["architectures"]}
    assert target_settings(Config(text_only, "copy")).family == "qwen3_5_moe_text"
    with pytest.raises(DFlashError, match="Qwen3_5MoeForSequenceClassification is not supported"):
        target_settings(Config(text_only | {"architectures": ["Qwen3_5MoeForSequenceClassification"]}, "copy"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "muse_glimmer_assistant"}, "DFlash in Meta's own layout"),
        ({"architectures": ["Gemma4DSparkModel"], "num_target_layers": 48}, "Gemma4DSpark kind"),
    ],
)
def test_drafters_with_layers_of_their_own_are_refused_for_what_they_are(values, message):
    with pytest.raises(DFlashError, match=message):
        drafter_settings(Config(values, "drafter"))


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("nvidia/Gemma-4-26B-A4B-NVFP4", "z-lab/gemma-4-26B-A4B-it-DFlash"),
        ("RadixArk/Qwen3.8-27B-NVFP4-BF16-LMHead", "z-lab/Qwen3.8-27B-DFlash2"),
        ("google/gemma-4-12B-it", "z-lab/gemma4-12B-it-DFlash"),
        ("Qwen/Qwen3-Coder-Next-FP8", "z-lab/Qwen3-Coder-Next-DFlash"),
        ("RadixArk/Qwen3.8-Flash-Next-NVFP4", "incoai/Qwen3.8-Flash-Next-DFlash2"),
        ("Qwen/Qwen4-35B-A3B-FP8", "RadixArk/Qwen4-35B-A3B-Dflash2"),
        ("google/gemma-4-26B-A4B", None),
    ],
)
def test_known_drafters_of_quantised_copies(model, drafter):
    assert known_drafters(model)[:1] == ((drafter,) if drafter else ())


@pytest.mark.parametrize("layout", ["stacked", "under moe"])
def test_gemmas_experts_as_quantisers_store_them(tmp_path, layout):
    """The same codes must be read as from compressed-tensors' own layout, with a matrix for each expert."""

    def rewritten(layout):
        def change(tensors):
            for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
                experts, outputs, inputs = tensors.pop(name).shape
                rng = torch.Generator().manual_seed(inputs)
                codes = torch.randint(-(2**31), 2**31, (experts, outputs, inputs // 8), generator=rng).int()
                parts = {"_packed": codes, "_scale": torch.rand(experts, outputs, inputs // 16, generator=rng)}
                stem, kinds = name.rpartition(".")[0], ["gate", "up"] if "gate" in name else ["down"]
                stem = stem.replace(".experts", ".moe.experts") if layout == "under moe" else stem
                for suffix, stack in parts.items():
                    apart = {
                        f"{stem}.{expert}.{kind}_proj.weight{suffix}": matrix.clone()
                        for expert in range(experts)
                        for kind, matrix in zip(kinds, stack[expert].chunk(len(kinds)), strict=True)
                    }
                    tensors |= {name + suffix: stack} if layout == "stacked" else apart

        target = copy_pair("gemma4", tmp_path / layout) / "target"
        config = AutoConfig.for_model("gemma4_text", **SIZES, **GEMMA)
        AutoModelForCausalLM.from_config(config).save_pretrained(target)
        edit_json(target, per_layer_config=..., **GEMMA)
        edit_tensors(target, change)
        return TargetWeights(checkpoint := Checkpoint(target), target_settings(checkpoint.config))

    found, usual = rewritten(layout), rewritten("usual")
    for name in ("layers.0.experts.gate_up_proj.weight", "layers.1.experts.down_proj.weight"):
        assert torch.equal(found.packed(name).expanded(), usual.packed(name).expanded())
        assert torch.equal(found(name), usual(name))


def test_a_tied_table_that_is_stored_as_the_head_is_exported_with_its_drafter(tmp_path):
    pair = copy_pair("llama", tmp_path)
    edit_tensors(pair / "target", lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    bundle = export_bundle(pair / "target", pair / "drafter", tmp_path / "bundle", dtype="float32")
    check_recorded_rounds(models_of(bundle, "torch"), "llama", slice(1))


@pytest.mark.parametrize("name", ["gemma4", "muse_glimmer", "qwen3_5-w4a16", "gpt_oss"])
def test_a_tied_table_is_found_in_any_shard_under_any_prefix_and_quantised(tmp_path, name):
    target = copy_pair(name, tmp_path) / "target"
    edit_json(target, tie_word_embeddings=True)
    tensors = {key: t for key, t in load_file(target / "model.safetensors").items() if "embed_tokens" not in key}
    codes = tensors.pop("lm_head.weight").to(torch.float8_e4m3fn)
    (target / "model.safetensors").unlink()
    save_file(tensors, target / "body.safetensors")
    save_file({"lm_head.weight": codes, "lm_head.weight_scale": torch.tensor(2.0)}, target / "head.safetensors")
    weights = Pair(target, None).target_weights
    for table in (weights.embedding(), weights.head(), weights.packed("lm_head.weight").expanded()):
        assert torch.equal(table, 2 * codes.float())
