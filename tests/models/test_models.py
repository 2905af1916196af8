"""The torch definition against Transformers and the authors' package, beyond the recorded pairs."""

import json

import pytest
import torch
import transformers

from dflash_trt import Options, export_bundle, load
from dflash_trt.decode.plan import Plan
from tests.support import device_checks
from tests.support.driving import Driver, record_drafts, same_answer, target_results
from tests.support.pairs import REFERENCE, authors_run, copy_pair, edit_json, edit_tensors, recorded, torch_models

PROMPT = recorded("qwen3")[3]["prompt_ids"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 5000.0}


def exported_answer(pair, prompt=PROMPT, **options):
    with load(
        export_bundle(pair / "target", pair / "drafter", pair / "bundle", dtype="float32", **options),
        speculation="chain",
    ) as engine:
        return engine.generate(prompt, Options(max_new_tokens=48))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {"attention_bias": True, "head_dim": 24, "rope_parameters": YARN}),
        (
            "Llama",
            {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        ),
    ],
)
@pytest.mark.exhaustive(but=["Qwen3-fields1", "Qwen2-fields0"])
def test_targets_equal_transformers(tmp_path, family, fields):
    """Sharded, and tapped out of order and on the last layer, which Transformers gives normed."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 4}
    config = getattr(transformers, f"{family}Config")(
        num_attention_heads=4, num_key_value_heads=2, eos_token_id=258, **sizes, **fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight.add_(0.15 * torch.randn_like(weight))
    pair = copy_pair("qwen3", tmp_path)
    (pair / "target" / "model.safetensors").unlink()
    model.save_pretrained(pair / "target", max_shard_size="200KB")
    edit_json(pair / "drafter", dflash_config={"target_layer_ids": [3, 1]})
    assert len(list((pair / "target").glob("*.safetensors"))) > 1

    expected = model(torch.tensor([PROMPT]), output_hidden_states=True)
    logits, taps = target_results(torch_models(pair), PROMPT)
    torch.testing.assert_close(logits, expected.logits[0, -1], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(
        taps[None], torch.cat([expected.hidden_states[4], expected.hidden_states[2]], -1), atol=5e-4, rtol=1e-4
    )
    assert (
        exported_answer(pair).token_ids
        == model.generate(torch.tensor([PROMPT]), max_new_tokens=48)[0, len(PROMPT) :].tolist()
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("window", {}),
        ("window", {"is_causal": True}),
        ("window", {"is_causal": False, "sliding_window": 2}),
        ("window", {"use_sliding_window": False, "layer_types": ...}),
        ("window", {"layer_types": ..., "max_window_layers": 1}),
        ("qwen3", {"dflash_config": {"target_layer_ids": ..., "input_embedding_scale": 1.5}}),
        ("dflash2", {"dflash_config": {"output_multiplier": 0.3, "final_logit_softcapping": 2.0}}),
    ],
)
@pytest.mark.exhaustive(but=["window-changes0", "dflash2-changes6"])
def test_drafter_variants_equal_the_authors(tmp_path, name, changes):
    pair = copy_pair(name, tmp_path)
    edit_json(pair / "drafter", **changes)
    driver = Driver(torch_models(pair))
    seen = record_drafts(driver.decoder.drafter)
    for length in (7, 8, 32):  # around the window
        seen.clear()
        result = driver.answer(PROMPT[:length], limit=48)
        tokens, rounds, logits = authors_run(pair, PROMPT[:length], 48 + 8)
        assert result.token_ids == tokens[:48] and result.rounds[:-1] == rounds[: len(result.rounds) - 1]
        torch.testing.assert_close(seen[0][1], logits, atol=5e-4, rtol=1e-4)
    assert same_answer(exported_answer(pair, PROMPT[:32]), result)


def test_a_smaller_block_equals_the_authors(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    result = exported_answer(pair, block_size=3)
    assert (
        max(result.rounds) == 3 and result.rounds[:-1] == authors_run(pair, PROMPT, 56, 3)[1][: len(result.rounds) - 1]
    )


def test_causal_is_read_from_dflash_config_too(tmp_path):
    answers = []
    for number, changes in enumerate(({"is_causal": True}, {"dflash_config": {"causal": True}}, {})):
        pair = copy_pair("qwen3", tmp_path / str(number))
        edit_json(pair / "drafter", **changes)
        driver = Driver(torch_models(pair))
        seen = record_drafts(driver.decoder.drafter)
        driver.answer(PROMPT, limit=2)
        answers.append(seen[0][1])
    assert torch.equal(answers[0], answers[1]) and not torch.allclose(answers[0], answers[2], atol=0.01)


def test_interleaved_rope(tmp_path):
    """The same drafter with the two halves of each head shuffled into pairs."""
    pair = copy_pair("window", tmp_path)
    pairs = torch.stack([torch.arange(16), torch.arange(16, 32)], dim=1).flatten()

    def interleave(tensors):
        for name, tensor in tensors.items():
            if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
                tensors[name] = tensor.unflatten(0, (-1, 32))[:, pairs].flatten(0, 1)

    edit_tensors(pair / "drafter", interleave)
    with pytest.raises(AssertionError):
        device_checks.check_recorded_rounds(torch_models(pair), "window")
    edit_json(pair / "drafter", dflash_config={"is_neox_style": False})
    device_checks.check_recorded_rounds(torch_models(pair), "window")


def test_the_selectors_codebooks_in_either_spelling(tmp_path):
    pair = copy_pair("dflash2", tmp_path)

    def respell(tensors):
        for name in [name for name in tensors if "codebook" in name]:
            tensors[name.removesuffix(".weight") if name.endswith(".weight") else f"{name}.weight"] = tensors.pop(name)

    edit_tensors(pair / "drafter", respell)
    device_checks.check_recorded_rounds(torch_models(pair), "dflash2")


def as_speculators(pair, kept, own_tables=True, **fields):
    """Rewrite a reference drafter in that layout, with a head over the tokens `kept`."""
    body = json.loads((pair / "drafter" / "config.json").read_text())
    drafting = {"block_size": body.pop("block_size", None)} | body.pop("dflash_config")
    config = {
        "architectures": body.pop("architectures"),
        "speculators_model_type": "dflash",
        "aux_hidden_state_layer_ids": [tap + 1 for tap in drafting.pop("target_layer_ids")],
        "draft_vocab_size": len(kept),
        "transformer_layer_config": body | {"use_sliding_window": False},
    }
    (pair / "drafter" / "config.json").write_text(json.dumps(config | drafting | fields))
    target = transformers.AutoModelForCausalLM.from_pretrained(pair / "target").state_dict()
    tables = {
        "embed_tokens.weight": target["model.embed_tokens.weight"],
        "lm_head.weight": target["lm_head.weight"][kept],
    }
    maps = {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(272), kept)}
    edit_tensors(
        pair / "drafter",
        lambda tensors: tensors.update((tables if own_tables else {}) | (maps if len(kept) < 272 else {})),
    )


@pytest.mark.parametrize(
    ("name", "reduced", "own_tables"), [("qwen3", False, True), ("window", True, True), ("llama", True, False)]
)
def test_the_speculators_layout_gives_the_same_rounds(tmp_path, name, reduced, own_tables):
    pair, row = copy_pair(name, tmp_path), recorded(name)[0]
    drafted = torch.tensor(sorted({token for draft in row["drafts"] for token in draft}))
    as_speculators(pair, drafted if reduced else torch.arange(272), own_tables)
    result = exported_answer(pair, row["prompt_ids"])
    assert (result.token_ids, result.rounds[: len(row["rounds"])]) == (row["token_ids"], row["rounds"])
    assert (pair / "bundle" / "draft_head.onnx").exists() == reduced


def test_a_drafters_own_tables_are_used_when_they_differ(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    as_speculators(pair, torch.arange(272))
    # The same drafter again, with its mask moved to another row and its head turned round.
    edit_json(pair / "drafter", mask_token_id=271)

    def change(tensors):
        tensors["embed_tokens.weight"][271] = tensors["embed_tokens.weight"][259]
        tensors["lm_head.weight"] *= -1
        tensors["norm.weight"] *= -1

    edit_tensors(pair / "drafter", change)
    row = recorded("qwen3")[0]
    assert exported_answer(pair, row["prompt_ids"]).rounds[: len(row["rounds"])] == row["rounds"]


def test_drafting_from_the_anchor_row(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    as_speculators(pair, torch.arange(272), sample_from_anchor=True)
    found = []
    for driver in (Driver(torch_models(folder)) for folder in (REFERENCE / "qwen3", pair)):
        seen = record_drafts(driver.decoder.drafter)
        result = driver.answer(PROMPT, limit=48)
        found.append(seen[0][1])
    assert driver.scheduler.policy.plans[0] == Plan(9) and len(found[1]) == 8
    torch.testing.assert_close(found[1][1:], found[0])  # each row now stands for the position after its own
    assert same_answer(exported_answer(pair), result) and result.token_ids == recorded("qwen3")[3]["token_ids"]
