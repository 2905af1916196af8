"""Rounding to int4 with regard to a matrix's inputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import DFlashError, export_bundle
from dflash_trt.export import calibration
from dflash_trt.quant import rounding
from dflash_trt.quant.feedback import input_moments
from dflash_trt.quant.rounding import quantize
from tests.support.driving import target_results
from tests.support.pairs import REFERENCE, models_of, recorded, torch_models


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([48, 128, 320]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_correlated_inputs_that_it_has_not_seen_lose_less_at_the_same_size(seed, inputs, dtype):
    rng = torch.Generator().manual_seed(seed)
    weight, mixing = torch.randn(40, inputs, generator=rng), torch.randn(12, inputs, generator=rng)
    seen, unseen = torch.randn(2, 500, 12, generator=rng) @ mixing + torch.randn(2, 500, inputs, generator=rng) / 2
    nearest, fitted = (quantize(weight, "int4", dtype, moments) for moments in (None, input_moments(seen)))
    assert (fitted.codes.shape, fitted.scale.shape) == (nearest.codes.shape, nearest.scale.shape)
    assert (unseen @ (fitted.expanded() - weight).T).norm() < 0.75 * (unseen @ (nearest.expanded() - weight).T).norm()
    assert (fitted.scale > 0).all()  # as TensorRT needs


@pytest.mark.parametrize("seen", [torch.eye(192), torch.zeros(5, 192)], ids=["independent", "zeros"])
def test_inputs_that_tell_nothing_give_the_nearest_codes(seen):
    weight = torch.randn(9, 192, generator=torch.Generator().manual_seed(0))
    fitted, nearest = (quantize(weight, "int4", torch.float32, moments) for moments in (input_moments(seen), None))
    assert torch.equal(fitted.codes, nearest.codes)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_moe"])
@pytest.mark.exhaustive(but=["qwen3"])
def test_an_export_is_closer_to_the_checkpoint_for_it(exported, monkeypatch, tmp_path, name):
    fitted = exported(name, quantize="int4")
    monkeypatch.setattr("dflash_trt.export.writer.calibrated", lambda *_: {})
    nearest = export_bundle(
        REFERENCE / name / "target", REFERENCE / name / "drafter", tmp_path / "b", dtype="float32", quantize="int4"
    )
    prompt = max((row["prompt_ids"] for row in recorded(name)), key=len)[:120]
    exact = target_results(torch_models(REFERENCE / name), prompt)[1]
    errors = [(target_results(models_of(folder, "torch"), prompt)[1] - exact).norm() for folder in (fitted, nearest)]
    assert errors[0] < 0.97 * errors[1]


def test_a_model_without_a_chat_template_reads_the_plain_text():
    tokenizer = torch_models(REFERENCE / "qwen3").tokenizer
    as_a_chat = tokenizer.decode(calibration.calibration_tokens(tokenizer))
    tokenizer.backend.chat_template = None
    assert "\n===\n" in tokenizer.decode(calibration.calibration_tokens(tokenizer)) and "\n===\n" not in as_a_chat


def test_a_rounding_that_is_not_the_checkpoints_matrix_stops_the_export(monkeypatch, tmp_path):
    monkeypatch.setattr(rounding, "quantize", lambda weight, *others: quantize(weight.flip(0), *others))
    with pytest.raises(DFlashError, match="is no rounding of the checkpoint's"):
        export_bundle(REFERENCE / "qwen3" / "target", None, tmp_path / "b", dtype="float32", quantize="int8")
