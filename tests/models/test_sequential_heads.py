"""DSpark and Domino. Their recorded rounds on every backend are in test_reference.py."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from dflash_trt import DFlashError, Options, build_engines
from dflash_trt.checkpoints.config import Config, drafter_settings
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.export.pair import Pair
from tests.support.driving import Driver
from tests.support.pairs import REFERENCE, SEQUENTIAL, copy_pair, edit_json, edit_tensors, recorded, torch_models
from tests.support.stand_ins import cuda

HEAD_FIELDS = ("markov_rank", "markov_head_type", "mask_token_id", "target_layer_ids")


def first_block(models, prompt):
    """The drafter's hidden states and logits after a prompt, and the anchor."""
    driver, seen = Driver(models), []
    real = driver.decoder.drafter.logits
    driver.decoder.drafter.logits = lambda hidden: seen.append((hidden, real(hidden))) or seen[-1][1]
    return *driver.answer(prompt, limit=2).token_ids[:1], *seen[0]


def along_the_best_chain(models, anchor, hidden, logits):
    """The pooled form's scores [D, V] and drafts, with every token in the pool."""
    head, tokens = models.backend.manifest.drafter.candidate_head(), torch.arange(272).expand_as(logits)
    table, rows, parent = head.scores(models.tables, hidden, logits, tokens, torch.tensor([anchor]))[0], [], 0
    for by_parent in table:
        rows.append(by_parent[parent])
        parent = int(rows[-1].argmax())
    assert head.exact_chain(models.tables, hidden, logits, torch.tensor([anchor]))[0].tolist() == [
        r.argmax() for r in rows
    ]
    return torch.stack(rows)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_the_pooled_form_gives_the_authors_corrected_logits(name):
    models = torch_models(REFERENCE / name)
    found = along_the_best_chain(models, *first_block(models, recorded(name)[-1]["prompt_ids"]))
    expected = load_file(REFERENCE / name / "first_round.safetensors")["corrected_logits"]
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_pooled_chains_give_the_recorded_rounds_and_sampled_trees_the_same_text(monkeypatch, name):
    models, row, sampled = torch_models(REFERENCE / name), recorded(name)[0], {"temperature": 0.8, "seed": 1}
    expected = Driver(models, PLAIN).answer(row["prompt_ids"], **sampled).token_ids
    cuda.enable_graphs(monkeypatch, models.backend)
    driver = Driver(models)
    driver.decoder.drafter.exact_chains = False
    assert driver.answer(row["prompt_ids"], limit=48).rounds[: len(row["rounds"])] == row["rounds"]
    assert Driver(models, Plan(12, True, True)).answer(row["prompt_ids"], **sampled).token_ids == expected
    assert not models.backend.runner.failed_stages


@pytest.mark.parametrize("kind", ["gated", "rnn"])
def test_the_other_dspark_heads_follow_their_formulas(tmp_path, kind):
    torch.manual_seed(0)
    pair, name = copy_pair("dspark", tmp_path), {"gated": "gate_proj", "rnn": "joint_proj"}[kind]
    mixer = torch.nn.Linear(*((80, 16) if kind == "gated" else (96, 48))).requires_grad_(False)
    edit_json(pair / "drafter", markov_head_type=kind)
    edit_tensors(
        pair / "drafter", lambda t: t.update({f"markov_head.{name}.{k}": v for k, v in mixer.state_dict().items()})
    )
    models, stored = torch_models(pair), load_file(pair / "drafter" / "model.safetensors")
    anchor, hidden, logits = first_block(models, [1, 2, 3])

    previous, state, expected = anchor, torch.zeros(16), []
    for h, base in zip(hidden[0], logits[0], strict=True):
        e = stored["markov_head.markov_w1.weight"][previous].float()
        if kind == "gated":
            u = mixer(torch.cat([h, e])).sigmoid() * e
        else:
            g, n, o = mixer(torch.cat([state, e, h])).chunk(3)
            u, state = o.tanh(), g.sigmoid() * state + (1 - g.sigmoid()) * n.tanh()
        expected.append(base + F.linear(u, stored["markov_head.markov_w2.weight"].float()))
        previous = int(expected[-1].argmax())
    torch.testing.assert_close(along_the_best_chain(models, anchor, hidden, logits), torch.stack(expected))


def as_specforge(config, tensors):
    config["dflash_config"] = {name: config.pop(name) for name in HEAD_FIELDS} | {"projector_type": "dspark"}
    config["architectures"] = ["DSparkDraftModel"]
    del tensors["embed_tokens.weight"], tensors["lm_head.weight"]


def as_early_specforge(config, tensors):
    as_specforge(config, tensors)
    tensors.update({f"logit_head.{name}": tensors.pop(name) for name in list(tensors) if "_head." in name})


def as_modelopt(config, tensors):
    as_specforge(config, tensors)
    config["architectures"] = ["DFlashDraftModel"]
    config["dflash_config"] |= {"shift_label": True, "use_confidence_head": config.pop("enable_confidence_head")}
    for name in list(tensors):
        tensors[name.removeprefix("markov_head.").replace("confidence_head.proj", "confidence_proj")] = tensors.pop(
            name
        )


def as_speculators(config, tensors):
    """With a reduced head, and nothing but the number of drafts to say that the anchor's row drafts."""
    own = {name: config.pop(name) for name in (*HEAD_FIELDS, "block_size", "architectures")}
    layers, kept = dict(config), torch.arange(272)[torch.arange(272) != 260]
    config.clear()
    config.update(own, speculators_model_type="dspark", transformer_layer_config=layers, draft_vocab_size=271)
    config["aux_hidden_state_layer_ids"] = [tap + 1 for tap in config.pop("target_layer_ids")]
    config["speculators_config"] = {"proposal_methods": [{"speculative_tokens": 7}]}
    tensors.update({name: tensors[name][kept] for name in ("lm_head.weight", "markov_head.markov_w2.weight")})
    tensors["d2t"] = kept - torch.arange(271)


@pytest.mark.parametrize("rewrite", [as_specforge, as_early_specforge, as_modelopt, as_speculators])
def test_every_layout_gives_the_recorded_rounds(tmp_path, rewrite):
    pair, row = copy_pair("dspark", tmp_path), recorded("dspark")[0]
    config = json.loads((pair / "drafter" / "config.json").read_text())
    edit_tensors(pair / "drafter", lambda tensors: rewrite(config, tensors))
    (pair / "drafter" / "config.json").write_text(json.dumps(config))
    with torch_models(pair).start("chain") as engine:
        assert engine.generate(row["prompt"], Options(max_new_tokens=48)).rounds[: len(row["rounds"])] == row["rounds"]
    if rewrite is as_speculators:
        config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] = 6
        assert drafter_settings(Config(config, "It")).depth == 6


def test_deepspecs_own_dflash_drafts_from_the_anchor_with_no_head(tmp_path):
    pair, prompt = copy_pair("dspark", tmp_path), recorded("dspark")[-1]["prompt_ids"]
    edit_json(pair / "drafter", markov_rank=0)
    edit_tensors(pair / "drafter", lambda tensors: [tensors.pop(name) for name in list(tensors) if "markov" in name])
    expected = load_file(pair / "first_round.safetensors")["draft_logits"]
    torch.testing.assert_close(first_block(torch_models(pair), prompt)[2][0], expected, atol=5e-4, rtol=1e-4)


def test_early_domino_is_refused(tmp_path):
    pair = copy_pair("domino", tmp_path)
    edit_json(pair / "drafter", dflash_config={"use_bias_gate": True})
    with pytest.raises(DFlashError, match="use_bias_gate"):
        Pair(pair / "target", pair / "drafter")


@pytest.mark.parametrize("name", SEQUENTIAL)
@pytest.mark.exhaustive
def test_they_build_with_tensorrt_rtx(own_bundle, name):
    pytest.importorskip("tensorrt_rtx")
    assert (build_engines(own_bundle(name), sm=89, max_num_seqs=1) / "drafter.engine").exists()
