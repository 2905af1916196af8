"""A first start and an agent's first turns at real sizes, with a ledger of the card's memory."""

import json

import pytest

from dflash_trt.bench.sizes import QWEN_27B, QWEN_35B, qwen3, with_drafter
from dflash_trt.runtime.scheduler import Scheduler
from tests.support import rehearsal
from tests.support.rehearsal import QWEN_397B
from tests.support.stand_ins.card import Card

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
LONG = ("--kv-cache-dtype", "int8", "--max-num-seqs", 4, "--max-model-len", 131072, "--max-total-tokens", 131072)


@pytest.fixture
def rehearse(run, monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path / "cache"))

    def rehearsed(configs, gigabytes, *flags, quantize=None, tensorrt=False):
        pair = rehearsal.write_configs(configs, tmp_path) + (["--quantize", quantize] if quantize else [])
        plan = json.loads(run("inspect", *pair, "--gpu-memory", gigabytes, "--json", *flags).stdout)["memory"]
        rehearsal.without_files(monkeypatch, configs, quantize)
        if tensorrt:
            rehearsal.with_full_tensorrt(monkeypatch)
        card = Card(gigabytes * 10**9)
        found = rehearsal.rehearse(run, monkeypatch, card, [*pair, *flags])
        print(found, f"peak {card.peak / 1e9:.2f} GB, in graphs' pool {card.graph_pool / 1e9:.2f}", plan)
        for name in ("max_model_len", "max_num_seqs", "max_total_tokens", "kv_cache_dtype"):
            assert getattr(found["limits"], name) == plan[name]
        assert card.peak == pytest.approx(plan["total_bytes"], rel=0.05)
        assert found["chunks"] <= 7 and found["host_reads"] == 1
        assert found["reused"] >= rehearsal.PROMPT_TOKENS - 32
        return found | {"planned": plan["total_bytes"]}

    return rehearsed


def test_the_27b_on_24_gb(rehearse):
    found = rehearse(QWEN_27B, 24, quantize="int4")
    assert found["limits"].max_model_len >= 65536 and found["limits"].max_num_seqs == 1
    assert found["launches"] <= 1000 and found["graphs"] <= 40


def test_the_27b_with_131072_tokens_on_24_gb(rehearse):
    assert rehearse(QWEN_27B, 24, *LONG, quantize="int4")["planned"] < 23e9


def test_the_35b_on_24_gb(rehearse):
    """Each chunk reads each expert once."""
    assert rehearse(QWEN_35B, 24, quantize="int4")["limits"].max_model_len >= 65536


def test_gpt_oss_20b_on_24_gb(rehearse):
    assert rehearse(GPT_OSS_20B, 24)["limits"].max_model_len >= 65536


def test_the_27b_in_fp8_on_two_cards_of_24_gb(rehearse):
    assert rehearse(QWEN_27B, 24, *LONG, "--tensor-parallel-size", 2, quantize="fp8")["sums"] == 2 * 64


@pytest.mark.exhaustive
def test_the_397b_on_eight_h100s(rehearse):
    flags = ("--tensor-parallel-size", 8, "--max-num-seqs", 2, "--max-model-len", 131072)
    assert rehearse(QWEN_397B, 80, *flags, quantize="int4")["sums"] == 2 * 60


def test_qwen3_8b_with_engines_on_an_h100(rehearse):
    assert rehearse(qwen3("8B"), 80, tensorrt=True)["backend"] == "tensorrt"


def test_an_engine_that_keeps_its_state_after_closing_fails_the_check_after_a_build(rehearse, monkeypatch, caplog):
    def close_and_keep(scheduler, error, close=Scheduler.close):
        kept = scheduler.decoder
        close(scheduler, error)
        scheduler.kept = kept

    monkeypatch.setattr(Scheduler, "close", close_and_keep)
    with pytest.raises(AssertionError):
        test_qwen3_8b_with_engines_on_an_h100(rehearse)
    assert "Going on without tensorrt. The GPU is out of memory" in caplog.text
