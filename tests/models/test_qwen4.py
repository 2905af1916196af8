"""Qwen4's streams, sparse attention and table of n-grams, against Transformers with no cache."""

import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen4_moe import modeling_qwen4_moe

from dflash_trt import DFlashError, export_bundle
from dflash_trt.base.device import CPU
from dflash_trt.bench.sizes import QWEN4_35B
from dflash_trt.bundle.manifest import NGRAMS, Bundle
from dflash_trt.checkpoints.config import Config, target_settings
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.export.ngram_file import table_in_memory
from dflash_trt.export.pair import Pair
from dflash_trt.ops.attention.operation import AttentionProblem
from dflash_trt.ops.indexer.operation import IndexerProblem
from dflash_trt.ops.streams.operation import StreamsProblem
from tests.support.driving import Cycling, Driver, assert_is_the_targets, assert_the_next_turn_continues, target_results
from tests.support.effort import examples
from tests.support.pairs import (
    REFERENCE,
    SPARSE,
    copy_pair,
    edit_json,
    edit_tensors,
    models_of,
    torch_models,
)
from tests.support.rehearsal import write_configs
from tests.support.stand_ins import cuda

END_OF_TEXT = 256
TEXT = random.Random(0).choices([*range(256), *[END_OF_TEXT] * 20], k=300)
PLANS = [PLAIN, Plan(3), Plan(8), Plan(5, branching=True), Plan(24, branching=True, lookup=True)]
TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding."
CONFIG = json.loads((REFERENCE / SPARSE / "target" / "config.json").read_text())["text_config"]


@pytest.fixture(scope="module")
def oracle():
    """Groups often tie at a score of zero, where `topk` takes any. Here it takes the earliest, as we do."""

    def select(scores, *others, real=modeling_qwen4_moe.select_compression_indices, **keywords):
        return real(torch.where(scores > 0, scores, -1.0 - torch.arange(scores.shape[-1])), *others, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_qwen4_moe, "select_compression_indices", select)
        yield AutoModelForCausalLM.from_pretrained(REFERENCE / SPARSE / "target").requires_grad_(False)


@pytest.fixture(scope="module", params=["torch", "onnxruntime"])
def models(request, exported):
    if request.param == "torch":  # with a pool that runs out, and chunks that end inside groups
        return torch_models(REFERENCE / SPARSE, slots=3, length=256, max_total_tokens=256, prefill_rows=37)
    return models_of(exported(SPARSE), "onnxruntime", 256, 2)


@settings(max_examples=examples(12))
@given(st.randoms(use_true_random=True), st.sampled_from([0, 10**9]))
def test_any_mix_of_trees_chunks_reuse_and_evictions_gives_transformers_logits(models, oracle, rng, host_bytes):
    driver, requests = Driver(models, policy=Cycling(rng.choices(PLANS, k=5)), host_bytes=host_bytes), []
    for _ in range(6):
        earlier = rng.choice([TEXT, TEXT[5:], *(request.tokens for request in requests)])
        more = rng.choices([*range(9), END_OF_TEXT], k=rng.choice([1, 2, 41]))
        prompt = earlier[: rng.choice([1, 6, 70, 131, 190])] + more
        requests.append(driver.submit(prompt, rng.randint(1, 24), logprobs=0))
        driver.step(rng.choice([0, 1, 3, 30]))
    for request in requests:
        assert_is_the_targets(oracle, driver.finish(request))


def test_the_next_turn_continues_from_every_kind_of_state(oracle):
    assert_the_next_turn_continues(torch_models(REFERENCE / SPARSE), oracle, TEXT[:30], [7, 8, 9], "limit")


def test_trees_through_our_kernels(oracle, monkeypatch):
    kinds = (AttentionProblem, IndexerProblem, StreamsProblem)
    cuda.enable_kernels(monkeypatch, only=kinds)
    models = torch_models(REFERENCE / SPARSE, length=64)
    assert_is_the_targets(oracle, Driver(models, Plan(6, branching=True)).answer(TEXT[:26], limit=5, logprobs=0))
    assert {
        type(problem) for problem, choice in models.backend.kernel_choices.items() if choice.candidate == "triton"
    } == {*kinds}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen4_text", {"intermediate_size": 48, "hc_count": 2, "indexer_compress_ratio": 2}),
        ("qwen4_exp_text", {"norm_topk_prob": False, "ngram_size": 2, "ple_layer_ids": [1]}),
    ],
)
def test_a_random_target_equals_transformers(tmp_path, family, changes):
    torch.manual_seed(0)
    has_experts = family != "qwen4_text"
    of_experts = ("expert", "moe", "ple_", "ngram", "topk", "router")
    fields = {key: value for key, value in CONFIG.items() if has_experts or not any(map(key.__contains__, of_experts))}
    config = AutoConfig.for_model(**fields | changes | {"model_type": family, "initializer_range": 0.2})
    oracle, pair = AutoModelForCausalLM.from_config(config).requires_grad_(False), copy_pair(SPARSE, tmp_path)
    for name, weight in oracle.named_parameters():
        if weight.dim() == 1 or "conv1d" in name:
            weight.uniform_(-0.5, 0.5)
    oracle.save_pretrained(pair / "target")
    edit_json(pair / "target", a_key_that_sounds_like_a_scale_factor=2)
    answer = Driver(torch_models(pair), Plan(8, branching=True)).answer(TEXT[:45], limit=12, logprobs=0)
    assert_is_the_targets(oracle, answer)


def test_flash_nexts_drafter_taps_the_streams_mean(oracle, tmp_path):
    pair, outputs = copy_pair(SPARSE, tmp_path), []
    (pair / "drafter").symlink_to((pair / "drafter").rename(tmp_path / "Qwen3.8-Flash-Next-DFlash2"))
    hooks = [layer.register_forward_hook(lambda *given: outputs.append(given[2][0])) for layer in oracle.model.layers]
    oracle(torch.tensor([TEXT[:30]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    models = torch_models(pair)
    means = [outputs[tap].unflatten(1, (4, -1)).mean(1) for tap in models.backend.manifest.taps]
    torch.testing.assert_close(target_results(models, TEXT[:30])[1], torch.cat(means, dim=1), atol=1e-4, rtol=1e-4)


def with_a_table(folder, store):
    """Make the table's rows 32 wide. `store` turns its values into tensors, and gives the values that those hold."""
    target, values = copy_pair(SPARSE, folder) / "target", []

    def change(tensors):
        stem = TABLE.removesuffix("ple_embedding.ngram_embedding.")
        for name in ("key_proj", "value_proj"):
            tensors[f"{stem}{name}.weight"] = tensors[f"{stem}{name}.weight"].repeat(1, 4)
        for shard in range(16):
            values.append(store(tensors, f"{TABLE}shard_{shard}.", torch.randn(58, 32)))
        tensors[TABLE.replace("ngram_embedding.", "token_lookup")] = torch.zeros(3)

    torch.manual_seed(0)
    edit_json(target, text_config={"ple_embed_dim": 256})
    edit_tensors(target, change)
    return target, torch.cat(values)


def in_bfloat16(tensors, shard, values):
    tensors[shard + "weight"] = values.bfloat16()
    return values.bfloat16().float()


def in_fp8(tensors, shard, values):
    codes = tensors[shard + "weight"] = (values * 8).to(torch.float8_e4m3fn)
    tensors[TABLE + "weight_scale"] = torch.tensor([0.125], dtype=torch.bfloat16)
    return codes.float() / 8


def in_nvfp4(tensors, shard, values):
    magnitudes, codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.randint(16, values.shape, dtype=torch.uint8)
    scales = tensors[shard + "weight_scale"] = (values[:, :2].abs() + 1).to(torch.float8_e4m3fn)
    tensors[shard + "weight"] = codes[:, ::2] | codes[:, 1::2] << 4
    tensors[TABLE + "weight_scale_2"] = torch.tensor(0.25)
    return torch.cat([magnitudes, -magnitudes])[codes.long()] * scales.float().repeat_interleave(16, 1) * 0.25


@pytest.mark.parametrize(
    ("store", "quantize", "words", "error"),
    [
        (in_bfloat16, None, 32, 0),
        (in_bfloat16, "int8", 9, 0.01),
        (in_bfloat16, "int4", 5, 0.12),
        (in_fp8, None, 9, 0),
        (in_fp8, "int4", 5, 0.12),
        (in_nvfp4, None, 6, 0),
    ],
)
def test_a_table_is_read_as_it_comes_or_rounded(tmp_path, store, quantize, words, error):
    target, values = with_a_table(tmp_path, store)
    pair = Pair(target, None, quantize=quantize)
    table = table_in_memory(pair.target_weights, pair.manifest("float32"), CPU)
    assert table.words.shape == (len(values), words)
    assert (table.rows(torch.arange(len(values))) - values).norm() <= error * values.norm()


def test_a_quantised_export_is_checked_against_transformers(tmp_path, run):
    target, values = with_a_table(tmp_path, in_fp8)
    bundle = Bundle.open(export_bundle(target, None, tmp_path / "b", dtype="bfloat16", quantize="int4"))
    assert bundle.manifest.files[NGRAMS].size == len(values) * 20
    assert "stored results are from Transformers" in run("verify", bundle.folder).stdout
    pytest.importorskip("tensorrt_rtx")
    run("build", bundle.folder, "--sm", 89, "--max-num-seqs", 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(TABLE + "shard_3.weight"), "do not have 928 rows"),
        (
            lambda tensors: tensors[TABLE.replace("embedding.ngram_embedding.", "embedding.ngram_heads_offsets")].add_(
                99
            ),
            "beyond its rows",
        ),
    ],
)
def test_a_damaged_table_is_refused(tmp_path, change, message):
    edit_tensors((pair := copy_pair(SPARSE, tmp_path)) / "target", change)
    with pytest.raises(DFlashError, match=message):
        torch_models(pair)


def test_a_small_host_is_told_before_the_download(run, tmp_path, monkeypatch):
    cuda.replace_everywhere(monkeypatch, "host_memory", lambda: 32 * 10**9)
    pair = write_configs(QWEN4_35B, tmp_path)
    whole, rounded = (
        json.loads(run("inspect", *pair, "--gpu-memory", 141, "--json", *flags).stdout)
        for flags in ((), ("--quantize", "int4"))
    )
    assert whole["memory"]["ngrams_on_the_host_bytes"] == 160_003_200 * 128 * 2
    assert "table of 41.0 GB" in whole["deployment"]["refusal"] and "--quantize int8" in whole["deployment"]["refusal"]
    assert rounded["deployment"]["refusal"] is None and rounded["memory"]["ngrams_on_the_host_bytes"] < 12e9


def mixed_precision(table):
    """As NVIDIA's release of Qwen3.8-Flash-Next states it."""
    layers = {
        f"model.language_model.layers.{n}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in range(48)
    }
    layers |= (
        {"model.language_model.layers.1.ple.ple_embedding.ngram_embedding": {"quant_algo": "FP8"}} if table else {}
    )
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("stated", "card", "advice"),
    [({"quant_method": "fp8"}, 48, None), (mixed_precision(True), 32, None), (mixed_precision(False), 32, "int4")],
    ids=["fp8", "mixed", "mixed with a whole table"],
)
def test_a_quantised_release_is_planned_as_it_comes(run, tmp_path, monkeypatch, stated, card, advice):
    cuda.replace_everywhere(monkeypatch, "host_memory", lambda: 32 * 10**9)
    pair = write_configs((QWEN4_35B[0] | {"quantization_config": stated}, QWEN4_35B[1]), tmp_path)
    refusal = json.loads(run("inspect", *pair, "--gpu-memory", card, "--json").stdout)["deployment"]["refusal"]
    assert refusal is None if advice is None else f"would fit with --quantize {advice}" in refusal


def test_a_note_among_the_settings_of_rope_is_let_through():
    values = json.loads((REFERENCE / SPARSE / "target" / "config.json").read_text())
    expected = target_settings(Config(values, "plain"))
    values.get("text_config", values)["rope_parameters"] |= {"_comment": "Hi", "original_max_position_embeddings": 64}
    assert target_settings(Config(values, "with notes")) == expected
