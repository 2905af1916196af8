"""A first start and an agent's first turns at real sizes, with a ledger of the card's memory."""

import json
from unittest.mock import Mock

import pytest
import torch

from dflash_trt.bench.floors import random_models, round_bytes
from dflash_trt.bench.sizes import QWEN4_35B, QWEN_27B, QWEN_35B, manifest_of, qwen3, with_drafter
from dflash_trt.bundle.limits import LimitArgs, Limits
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.runtime.scheduler import Scheduler
from tests.support import rehearsal
from tests.support.driving import state_of
from tests.support.rehearsal import QWEN_397B, seeing
from tests.support.stand_ins.card import Card, Ledger

pytest.importorskip("triton")

_GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "max_position_embeddings": 131072}
_GPT_OSS |= {"num_hidden_layers": 24, "num_attention_heads": 64, "intermediate_size": 2880, "num_local_experts": 32}
_PLAIN = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GPT_OSS_20B = with_drafter(
    _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _PLAIN}},
    num_hidden_layers=8,
    num_attention_heads=64,
    head_dim=64,
    intermediate_size=7680,
    block_size=8,
    target_layer_ids=[1, 6, 11, 16, 21],
)
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
AWQ_27B = QWEN_27B[0] | {"quantization_config": _AWQ}, QWEN_27B[1]
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
_LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B = with_drafter(_LLAMA | {"max_position_embeddings": 131072}, max_position_embeddings=40960, block_size=10)
LONG = ("--kv-cache-dtype", "int8", "--max-num-seqs", 4, "--max-model-len", 131072, "--max-total-tokens", 131072)


@pytest.fixture
def rehearse(run, monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))

    def rehearsed(configs, gigabytes, *flags, quantize=None, tensorrt=False, host=64):
        pair = rehearsal.write_configs(configs, tmp_path) + (["--quantize", quantize] if quantize else [])
        plan = json.loads(run("inspect", *pair, "--gpu-memory", gigabytes, "--json", *flags).stdout)["deployment"]
        rehearsal.without_files(monkeypatch, configs, quantize, host)
        card = Card(gigabytes * 10**9)
        if tensorrt:
            rehearsal.with_full_tensorrt(monkeypatch, card)
        found = rehearsal.rehearse(run, monkeypatch, card, [*pair, *flags])
        print(found, f"peak {card.peak / 1e9:.2f} GB, in graphs' pool {card.graph_pool / 1e9:.2f}", plan)
        for name in ("max_model_len", "max_num_seqs", "max_total_tokens", "kv_cache_dtype"):
            assert getattr(found["limits"], name) == plan[name]
        assert card.peak == pytest.approx(plan["total_bytes"], rel=0.05)
        assert found["chunks"] <= 7 and found["host_reads"] == 1
        assert found["reused"] >= rehearsal.PROMPT_TOKENS - 64
        return found | {"planned": plan["total_bytes"], "pinned": card.pinned}

    return rehearsed


def test_the_27b_on_24_gb(rehearse):
    found = rehearse(QWEN_27B, 24, quantize="int4")
    assert found["limits"].max_model_len >= 65536 and found["limits"].max_num_seqs == 1
    assert found["launches"] <= 1000 and found["graphs"] <= 55 and "FlashAttention" in found["candidates"]


def test_the_27b_with_131072_tokens_and_a_screenshot_on_24_gb(rehearse):
    assert rehearse(seeing(QWEN_27B), 24, *LONG, quantize="int4")["planned"] < 23e9


def test_the_27b_in_awq_on_24_gb(rehearse):
    found = rehearse(AWQ_27B, 24)
    assert found["limits"].max_model_len > 100_000 and found["round_bytes"] <= 18.5e9


def test_the_35b_on_24_gb(rehearse):
    """Each chunk reads each expert once."""
    found = rehearse(QWEN_35B, 24, quantize="int4")
    assert found["limits"].max_model_len >= 65536 and found["launches"] < 950


def test_the_35b_with_many_slots_on_an_h100(rehearse):
    """A large vocabulary makes the logits of a round, which is run before it is captured, most of the scratch space."""
    assert rehearse(QWEN_35B, 84, quantize="int4")["limits"].max_num_seqs >= 32


def test_qwen4_with_131072_tokens_on_24_gb_in_a_desktop_with_32_gb(rehearse):
    found = rehearse(seeing(QWEN4_35B), 24, quantize="int4", host=32)
    assert found["limits"].max_model_len == 131072 and found["launches"] <= 1300 and 10e9 < found["pinned"] < 12e9
    short, long = found["plain_bytes"]
    assert short < long <= min(3e9, 1.1 * short)


def test_gpt_oss_20b_on_24_gb(rehearse):
    assert rehearse(GPT_OSS_20B, 24)["limits"].max_model_len >= 65536


def test_the_27b_in_fp8_on_two_cards_of_24_gb(rehearse):
    assert rehearse(QWEN_27B, 24, *LONG, "--tensor-parallel-size", 2, quantize="fp8")["sums"] == 2 * 64


@pytest.mark.exhaustive
def test_the_397b_on_eight_h100s(rehearse):
    flags = ("--tensor-parallel-size", 8, "--max-num-seqs", 2, "--max-model-len", 131072)
    assert rehearse(QWEN_397B, 80, *flags, quantize="int4")["sums"] == 2 * 60


def test_llamas_drafter_drafts_at_100000_tokens_for_what_it_costs_at_16000(monkeypatch):
    card, manifest, read = Card(80 * 10**9), manifest_of(LLAMA_8B), {}
    card.install(monkeypatch)
    for length in (16_000, 100_000):
        limits = Limits.from_args(manifest.target, LimitArgs(length + 64, 1)).on_gpu()
        with Ledger(card), (models := random_models(manifest, limits, torch.device("meta"))).backend.active():
            decoder = models.decoder()
            decoder.drafter.draft = draft = Mock(wraps=decoder.drafter.draft)
            decoder.launch(Plan(10), SamplingFeatures(), 1, length)
        drafting = round_bytes(models.backend, Plan(10), 1, length) - round_bytes(models.backend, PLAIN, 1, length)
        read[length] = sum(tensor.nbytes for tensor in state_of(decoder.drafter, 0)), drafting
        assert draft.called
    assert read[16_000] == read[100_000]


def test_qwen3_8b_with_engines_on_an_h100(rehearse):
    found = rehearse(qwen3("8B"), 80, tensorrt=True)
    assert found["backend"] == "TensorRtBackend" and found["limits"].max_num_seqs >= 64


def test_the_27b_with_the_plugin_and_131072_tokens_on_24_gb(rehearse):
    assert rehearse(seeing(QWEN_27B), 24, *LONG, quantize="int4", tensorrt=True)["backend"] == "TensorRtBackend"


@pytest.mark.exhaustive
def test_an_engine_that_keeps_its_state_after_closing_fails_the_check_after_a_build(rehearse, monkeypatch, caplog):
    def close_and_keep(scheduler, error, close=Scheduler.close):
        kept = scheduler.decoder
        close(scheduler, error)
        scheduler.kept = kept

    monkeypatch.setattr(Scheduler, "close", close_and_keep)
    with pytest.raises(AssertionError):
        test_qwen3_8b_with_engines_on_an_h100(rehearse)
    assert "stored in the engine. The GPU is out of memory" in caplog.text
