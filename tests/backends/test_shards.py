"""A target divided among ranks gives what the whole one does, in every family and format."""

from contextlib import closing, contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_trt import DFlashError, Options, export_bundle
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.bundle.shards import sharded
from dflash_trt.decode.plan import Plan
from dflash_trt.runtime.sizing.plan import Footprint
from tests.models.test_families import GEMMA, GRANITE, SIZES
from tests.support import device_checks
from tests.support.driving import Driver, target_results
from tests.support.pairs import (
    HYBRID,
    PAIRS,
    REFERENCE,
    SEQUENTIAL,
    SPARSE,
    WITH_EXPERTS,
    WITH_WINDOWS,
    copy_pair,
    edit_json,
    models_of,
    recorded,
)
from tests.support.stand_ins import threaded_ranks

TEXT = [7 * index % 256 for index in range(400)]


@pytest.fixture(autouse=True)
def _in_threads(monkeypatch):
    threaded_ranks.install(monkeypatch)


@contextmanager
def opened(folder, ranks, length=256, slots=3, **pool):
    models = models_of(sharded(Bundle.open(folder), ranks), "torch", length, slots, **pool)
    with closing(models.backend):
        yield models


@pytest.mark.parametrize(
    ("name", "ranks"),
    [*((name, 2) for name in (*PAIRS, HYBRID, SPARSE, *WITH_EXPERTS, *WITH_WINDOWS, *SEQUENTIAL)), ("qwen3", 4)],
)
@pytest.mark.exhaustive(but=["dflash2-2", "qwen3_5-2", "qwen3_next-2", "qwen4-2", "gpt_oss-2", "qwen3-4"])
def test_recorded_tokens_and_rounds_as_chains_and_as_trees_in_a_batch(exported, name, ranks):
    with opened(exported(name), ranks) as models:
        device_checks.check_recorded_rounds(models, name)
        device_checks.check_recorded_tokens_with_trees(models, name)


def test_a_checkpoint_that_came_quantised_gives_its_recorded_tokens(tmp_path):
    folder = export_bundle(
        REFERENCE / "qwen3_5-w4a16" / "target", REFERENCE / HYBRID / "drafter", tmp_path / "b", dtype="float32"
    )
    with opened(folder, 2) as models:
        for row in recorded("qwen3_5-w4a16"):
            answer = Driver(models, Plan(8, branching=True)).answer(row["prompt_ids"], limit=len(row["token_ids"]))
            assert answer.token_ids == row["token_ids"]


def assert_as_with_one_rank(folder, ranks):
    with opened(folder, ranks) as shared, opened(folder, 1) as whole:
        found, expected = (target_results(models, TEXT[:40]) for models in (shared, whole))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "ranks"), [("llama", "int4", 2), ("qwen3_5_moe", "int4", 2), ("qwen3", "int8", 2)]
)
def test_packed_weights_are_cut_and_never_rounded_again(exported, monkeypatch, name, kind, ranks):
    monkeypatch.setattr("dflash_trt.backends.torch.backend.MOST_EXPANDED_BYTES", 0)
    assert_as_with_one_rank(exported(name, quantize=kind), ranks)


@pytest.mark.parametrize(("family", "fields"), [("granitemoe", GRANITE), ("gemma4_text", GEMMA)])
@pytest.mark.exhaustive(but=["granitemoe-fields0"])
def test_families_without_a_recorded_pair(tmp_path, family, fields):
    target = copy_pair("gemma4", tmp_path) / "target"
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **fields)).save_pretrained(target)
    edit_json(target, per_layer_config=..., **fields)
    assert_as_with_one_rank(export_bundle(target, None, tmp_path / "b", dtype="float32"), 2)


def test_a_rank_holds_what_the_plan_says(exported):
    bundle = sharded(Bundle.open(exported(HYBRID)), 2)
    read, module = StoredWeights(bundle, "target"), bundle.manifest.module("target")
    held = sum(read(name).untyped_storage().nbytes() for name, _ in module.named_parameters())
    planned, whole = (Footprint.of_bundle(bundle).among(ranks).of_a_worker().weights_bytes for ranks in (2, 1))
    assert held == pytest.approx(planned, rel=0.001) and planned < 0.51 * whole


@pytest.mark.parametrize("name", [HYBRID, "gemma4"])
@pytest.mark.exhaustive(but=["qwen3_5"])
def test_sampling_grammars_the_pool_and_the_host_tier(exported, name):
    sampled = Options(max_new_tokens=70, temperature=0.9, top_p=0.9, seed=4, presence_penalty=1, ignore_eos=True)
    prompts = [TEXT[start : start + 90] for start in (0, 100, 200)]

    def answers(ranks):
        with opened(exported(name), ranks, max_total_tokens=256) as models, models.start("tree", lookup=True) as engine:
            results = list(engine.generate_many(prompts, sampled))
            results += engine.generate_many([[*prompt, 5] for prompt in prompts], Options(regex="([a-m]{5} ){4}"))
            assert engine.load().preemptions and engine.load().hits["host"]
        return [result.token_ids for result in results]

    assert answers(2) == answers(1)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(run, exported):
    for source in (exported(), REFERENCE / "qwen3" / "target"):
        for arguments in (("inspect", source), ("generate", source, "Hi")):
            said = run(*arguments, "--tensor-parallel-size", 3, status=1).stderr
            assert "3 ranks cannot share its 4 attention heads. This model takes 1, 2 or 4." in said
    with pytest.raises(DFlashError, match="use --backend torch"):
        models_of(sharded(Bundle.open(exported()), 2), "onnxruntime")


def test_verify_bench_and_the_measured_policy(run, exported, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    assert "with 2 ranks" in run("verify", exported(HYBRID), "--tensor-parallel-size", 2).stdout
    flags = ("--prompts", tmp_path / "prompts.txt", "--baselines", "none", "--max-new-tokens", 8)
    assert "with 2 ranks" in run("bench", exported(), *flags, "--tensor-parallel-size", 2).stdout
