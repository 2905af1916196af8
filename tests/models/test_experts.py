"""Mixtures of experts. Their recorded rounds on every backend are in test_reference.py."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3MoeConfig

from dflash_trt import DFlashError, build_engines, export_bundle
from dflash_trt.backends.torch import backend as pytorch
from dflash_trt.bundle.graphs import read_graph
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.ops.experts.operation import ExpertsProblem
from dflash_trt.ops.operation import TRITON
from tests.support.driving import Driver, assert_is_the_targets, target_results
from tests.support.pairs import REFERENCE, copy_pair, edit_json, edit_tensors, models_of, recorded, rehash, torch_models
from tests.support.serving import serving
from tests.support.stand_ins import cuda

NAME = "qwen3_moe"
PROMPT = recorded(NAME)[-1]["prompt_ids"]


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_quantised_experts_agree_on_every_path(exported, monkeypatch, kind):
    """Export itself holds the expanded weights against Transformers."""
    bundle = Bundle.open(exported(NAME, quantize=kind))
    expected = target_results(models_of(bundle, "torch"), PROMPT)
    monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
    for backend in ("onnxruntime", "torch"):
        torch.testing.assert_close(target_results(models_of(bundle, backend), PROMPT), expected, atol=2e-3, rtol=1e-3)


def test_the_kernel_gives_the_recorded_rounds(monkeypatch):
    pytest.importorskip("triton")
    cuda.enable_kernels(monkeypatch, only=ExpertsProblem)  # the other kernels have tests of their own
    models, row = torch_models(REFERENCE / NAME), recorded(NAME)[0]
    experts = models.backend.modules["target"].layers[0].mlp.experts
    assert experts.gate_up_proj.candidate == experts.down_proj.candidate == TRITON
    result = Driver(models).answer(row["prompt_ids"], limit=1 + sum(row["rounds"][:2]))
    assert result.token_ids == row["token_ids"][: len(result.token_ids)] and result.rounds == row["rounds"][:2]


def test_export_streams_large_stacks_of_experts(tmp_path, monkeypatch, run):
    monkeypatch.setattr("dflash_trt.models.layers.weighted.LARGE_WEIGHT", 1000)
    folder = export_bundle(REFERENCE / NAME / "target", REFERENCE / NAME / "drafter", tmp_path / "b", dtype="float32")
    assert "stored results are from Transformers" in run("verify", folder).output


@pytest.mark.exhaustive
def test_verify_in_half_precision_passes_and_still_finds_a_wrong_stack(own_bundle, run):
    folder = own_bundle(NAME, dtype="float16", quantize="int4")
    assert "No fault found" in run("verify", folder).stdout
    stored = next(
        t for t in read_graph(Bundle.open(folder), "target").graph.initializers.values() if "experts.down" in t.name
    )
    with (folder / "target.weights").open("r+b") as file:
        file.seek(stored.const_value.offset)
        file.write(bytes(stored.const_value.length))
    rehash(folder)
    assert "taps off by" in run("verify", folder, status=1).output


def test_experts_stored_together_as_on_the_hub(tmp_path):
    def join(tensors):
        for layer in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{layer}.experts.{expert}.{matrix}_proj.weight") for expert in range(8)])
                for matrix in ("gate", "up", "down")
            )
            tensors[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
            tensors[f"{layer}.experts.down_proj"] = down

    pair, row = copy_pair("qwen3_5_moe", tmp_path), recorded("qwen3_5_moe")[0]
    edit_tensors(pair / "target", join)
    assert Driver(torch_models(pair)).answer(row["prompt_ids"], limit=48).token_ids == row["token_ids"]


def test_dense_layers_among_the_experts(tmp_path):
    pair = copy_pair(NAME, tmp_path)
    values = json.loads((pair / "target" / "config.json").read_text())
    torch.manual_seed(0)
    config = Qwen3MoeConfig(**values | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "initializer_range": 0.2})
    oracle = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    oracle.save_pretrained(pair / "target")
    assert_is_the_targets(oracle, Driver(torch_models(pair)).answer(PROMPT, limit=12, logprobs=0))


@pytest.mark.parametrize(
    ("config", "tensor", "message"),
    [
        ({"num_experts_per_tok": 9}, None, "at most the 8 experts"),
        ({"num_local_experts": 7}, None, r"has the shape \[8, "),
        (
            {},
            "model.layers.2.mlp.experts.5.up_proj.weight",
            r"`model.layers.2.mlp.experts.5.up_proj.weight` is missing",
        ),
    ],
)
def test_refusals(tmp_path, config, tensor, message):
    pair = copy_pair(NAME, tmp_path)
    edit_json(pair / "target", **config)
    edit_tensors(pair / "target", lambda tensors: tensors.pop(tensor, None))
    with pytest.raises(DFlashError, match=message):
        export_bundle(pair / "target", pair / "drafter", pair / "bundle")


@pytest.mark.exhaustive
def test_they_build_with_tensorrt_rtx(own_bundle):
    pytest.importorskip("tensorrt_rtx")
    folder = own_bundle(NAME, dtype="float16", quantize="int4")
    assert (build_engines(folder, sm=89, max_num_seqs=2) / "target.engine").exists()


def test_a_hybrid_with_experts_is_served_and_benchmarked(exported, run):
    name = "qwen3_5_moe"
    folder, row = exported(name), recorded(name)[1]
    expected = run("generate", folder, row["prompt"], "--max-new-tokens", 12, "--speculation", "off").stdout
    with serving(folder, "--max-num-seqs", "2", "--speculation", "tree") as server:
        messages = [{"role": "user", "content": row["prompt"]}]
        reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=12, temperature=0)
    assert reply.choices[0].message.content.strip() == expected.strip() != ""
    flags = ("--max-new-tokens", 12, "--speculation", "chain", "--baselines", "transformers")
    assert "Transformers" in run("bench", folder, "--prompts", REFERENCE / name / "expected.jsonl", *flags).stdout


def test_shares_that_do_not_add_up_and_a_dense_layer(tmp_path):
    pair = copy_pair(NAME, tmp_path)
    edit_json(pair / "target", norm_topk_prob=..., mlp_only_layers=[1])
    torch.manual_seed(0)
    oracle = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(pair / "target", initializer_range=0.2)).eval()
    oracle.save_pretrained(pair / "target")
    assert oracle.config.norm_topk_prob is False
    models = models_of(export_bundle(pair / "target", None, pair / "b", dtype="float32"))
    assert_is_the_targets(oracle, Driver(models).answer(PROMPT, logprobs=0))
