"""Checkpoints that come quantised, as the compressed-tensors library writes them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import DFlashError, export_bundle
from dflash_trt.backends import pytorch
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.memory import Footprint
from dflash_trt.runtime.loading import Models
from tests.driving import Driver, target_results
from tests.pairs import HYBRID, REFERENCE, copy_pair, edit_json, edit_tensors, recorded

NAME = "qwen3_5-w4a16"
TARGET, DRAFTER = REFERENCE / NAME / "target", REFERENCE / HYBRID / "drafter"
STATED = json.loads((TARGET / "config.json").read_text())["quantization_config"]
MLP = "model.language_model.layers.1.mlp"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle.open(export_bundle(TARGET, DRAFTER, tmp_path_factory.mktemp("packed") / "b", dtype="float32"))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_gives_transformers_tokens(bundle, monkeypatch, backend):
    monkeypatch.setattr(pytorch, "MOST_EXPANDED_BYTES", 0)
    driver = Driver(Models.open(bundle, backend))
    for row in recorded(NAME):
        assert driver.answer(row["prompt_ids"], limit=len(row["token_ids"])).token_ids == row["token_ids"]


def test_its_own_scales_are_kept_and_nothing_else_is_rounded(bundle):
    _, scale = StoredWeights(bundle, "target").quantised("layers.1.mlp.down_proj.weight")
    assert torch.equal(scale.T, load_file(TARGET / "model.safetensors")[f"{MLP}.down_proj.weight_scale"])
    assert StoredWeights(bundle, "head").quantised("lm_head.weight") is None
    files = [
        file.size for name, file in bundle.manifest.files.items() if name.endswith(("weights", "tables.safetensors"))
    ]
    assert Footprint.of(bundle.manifest).weights_bytes == pytest.approx(sum(files), rel=0.01)


def test_quantize_adds_the_head_and_the_drafter(bundle, tmp_path, run):
    smaller = Bundle.open(export_bundle(TARGET, DRAFTER, tmp_path / "b", dtype="float16", quantize="int4"))
    assert StoredWeights(smaller, "head").quantised("lm_head.weight")
    ours, theirs = (StoredWeights(b, "target").quantised("layers.1.mlp.gate_up_proj.weight") for b in (smaller, bundle))
    assert torch.equal(ours[0], theirs[0])
    assert "stored results are from Transformers" in run("verify", smaller.folder).stdout


def test_packed_experts_among_plain_ones(tmp_path):
    """Random codes in layers 0 and 1. Export holds their reading against Transformers' model."""
    rng, pair = torch.Generator().manual_seed(0), copy_pair("qwen3_moe", tmp_path)

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name and name.split(".")[2] in "01"]:
            outputs, inputs = tensors.pop(name).shape
            words = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, generator=rng).view(torch.int32)
            scale = torch.rand(outputs, inputs // 32, generator=rng) / 30
            tensors.update({f"{name}_packed": words, f"{name}_scale": scale})

    edit_tensors(pair / "target", pack)
    edit_json(pair / "target", quantization_config=STATED)
    bundle = Bundle.open(export_bundle(pair / "target", pair / "drafter", pair / "b", dtype="float32"))
    assert StoredWeights(bundle, "target").quantised("layers.1.mlp.experts.gate_up_proj.weight")
    fused, plain = (target_results(Models.open(bundle, name), list(range(40))) for name in ("onnxruntime", "torch"))
    torch.testing.assert_close(fused, plain, atol=2e-3, rtol=1e-3)


def with_weights(**changes):
    group = STATED["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "gptq"}, "'gptq', which is not read"),
        ({"format": "nvfp4-pack-quantized"}, "format"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (with_weights(symmetric=False), "symmetric"),
        (with_weights(num_bits=8), "num_bits"),
        (with_weights(actorder="group"), "actorder"),
    ],
)
def test_other_formats_are_refused_from_the_config(tmp_path, change, message):
    target = copy_pair(NAME, tmp_path) / "target"
    edit_json(target, quantization_config=change)
    (target / "model.safetensors").unlink()
    with pytest.raises(DFlashError, match=f"{message}.*Use the unquantised checkpoint"):
        export_bundle(target, DRAFTER, tmp_path / "b")


def unpack_the_gate(tensors):
    for suffix in ("packed", "scale", "shape"):
        del tensors[f"{MLP}.gate_proj.weight_{suffix}"]
    tensors[f"{MLP}.gate_proj.weight"] = torch.zeros(96, 64)


@pytest.mark.parametrize(
    ("change", "quantize", "message"),
    [
        (lambda tensors: None, "int8", "4-bit weights already"),
        (lambda tensors: tensors.pop(f"{MLP}.up_proj.weight_scale"), None, "weight_scale` is missing"),
        (lambda tensors: tensors.update({f"{MLP}.up_proj.weight_g_idx": torch.zeros(64)}), None, "g_idx` is not part"),
        (unpack_the_gate, None, "only some of"),
    ],
)
def test_refusals(tmp_path, change, quantize, message):
    target = copy_pair(NAME, tmp_path) / "target"
    edit_tensors(target, change)
    with pytest.raises(DFlashError, match=message):
        export_bundle(target, DRAFTER, tmp_path / "b", quantize=quantize)
