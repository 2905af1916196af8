import json
import re
import shutil
import sys
from contextlib import ExitStack
from datetime import date
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from dflash_trt.backends.phases import Phases
from dflash_trt.base.options import Options
from dflash_trt.bench import measure
from dflash_trt.bench.arms import Sample
from dflash_trt.bench.datasets import load_dataset
from tests.support.pairs import HYBRID, MTP, REFERENCE, SPARSE, WITH_PICTURES, recorded

PROMPTS = REFERENCE / "qwen3" / "expected.jsonl"


def test_the_full_benchmark(run, exported, tmp_path):
    awkward = shutil.copy(PROMPTS, tmp_path / "a|b <i>$x^$ [bold].jsonl")
    sweeps = ("--concurrency", "1,2", "--context", "64,128", "--draft-cost", "--compare", "tree:8")
    flags = (
        "--prompts",
        awkward,
        "--max-samples",
        2,
        "--max-new-tokens",
        24,
        "--speculation",
        "chain",
        "--output",
        tmp_path / "out",
    )
    output = run("bench", exported(), *flags, *sweeps).stdout
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    arms = results["sets"][awkward.stem]
    assert list(arms) == [
        "Transformers",
        *["dflash package"] * bool(find_spec("dflash")),
        "ours, no drafter",
        "ours, chain",
        "ours, tree:8",
    ]
    assert all((row["same_output"], row["tokens"]) == (2, 48) for row in arms.values())
    assert arms["Transformers"]["speedup"] == 1 and arms["ours, no drafter"]["acceptance_length"] == 1
    assert arms["ours, chain"]["acceptance_length"] > 2
    assert list(results["concurrency"]) == ["1", "2"] and list(results["context"]) == ["64", "128"]
    assert {"target graph", "drafter graph", "accept"} < results["phases"]["shares"].keys()
    assert sum(results["phases"]["shares"].values()) == pytest.approx(1)
    assert len(results["draft_cost"]) == 9 and len(list((tmp_path / "out").glob("*.png"))) == 6
    page = (tmp_path / "out" / "bench.md").read_text()
    facts = (
        "| Model | target |",
        "drafter, with blocks of 8",
        f"| Date | {date.today()}"[:14],
        "onnxruntime 1.",
        "greedy",
    )
    assert all(fact in page for fact in facts) and str(tmp_path.parent) not in page
    assert re.search(r"\| ours, chain( \| [\d.]+x? \([\d.]+ to [\d.]+\)){5}", page)
    assert awkward.stem in output and r"## a\|b \<i\>\$x^\$ \[bold\]" in (tmp_path / "out" / "bench.md").read_text()


def test_sampled_arms_of_ours_agree_with_each_other(run, exported):
    flags = ("--prompts", PROMPTS, "--max-new-tokens", 8, "--temperature", 1, "--top-k", 20, "--json")
    arms = json.loads(run("bench", exported(), *flags).stdout)["sets"]["expected"]
    assert arms["ours, auto"]["same_output"] == 4 and arms["Transformers"]["same_output"] is None


def test_an_mtp_head_is_compared_with_a_block_drafter(run, exported, tmp_path):
    model, drafter = REFERENCE / MTP / "target", REFERENCE / HYBRID / "drafter"
    flags = ("--prompts", PROMPTS, "--max-samples", 2, "--max-new-tokens", 24, "--speculation", "chain")
    flags += ("--baselines", "none", "--compare-draft", "mtp")
    run("bench", model, "--draft", drafter, *flags, "--output", tmp_path / "out")
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    block, head = (each["sets"]["expected"]["ours, chain"] for each in (results, *results["other_drafters"]))
    assert block["same_output"] == head["same_output"] == 2
    assert 1 < head["acceptance_length"] != block["acceptance_length"]
    page = (tmp_path / "out" / "bench.md").read_text()
    assert all(f"| expected | {name} | ours, chain |" in page for name in ("drafter", "mtp"))
    assert "name the model" in run("bench", exported(), *flags, status=1).stderr


def test_prompts_with_pictures_are_measured(run, exported, tmp_path):
    name = WITH_PICTURES[0]
    (given := tmp_path / "pictures.jsonl").write_text(json.dumps({"messages": recorded(name)[0]["messages"]}))
    flags = ("--prompts", given, "--max-new-tokens", 8, "--speculation", "chain", "--baselines", "none", "--json")
    assert (
        json.loads(run("bench", exported(name), *flags).stdout)["sets"]["pictures"]["ours, chain"]["same_output"] == 1
    )


def test_the_authors_package_is_left_out_for_a_target_that_it_cannot_run(run, exported):
    pytest.importorskip("dflash")
    flags = ("--prompts", PROMPTS, "--max-samples", 1, "--max-new-tokens", 4, "--speculation", "chain", "--json")
    result = run("bench", exported(SPARSE), *flags)
    assert "fails on this target" in result.stderr and "Transformers" in json.loads(result.stdout)["sets"]["expected"]


def test_the_cost_of_quantising(run, exported):
    flags = ("--prompts", PROMPTS, "--max-new-tokens", 24, "--baselines", "none", "--speculation", "off", "--json")
    none, small, large = (
        json.loads(run("bench", exported(**options), "--against", exported(), *flags).stdout)["quantisation"]
        for options in ({}, {"quantize": "int8"}, {"quantize": "int4"})
    )
    assert (none["kl_divergence"], none["top1_agreement"], none["positions"]) == (0, 1, 96)
    assert 0 < small["kl_divergence"] < large["kl_divergence"] and large["top1_agreement"] < small["top1_agreement"]


def test_the_references_definitions():
    plain = [Sample(10, 0.1, 1.0, [1], rounds=[1] * 9), Sample(20, 0.3, 4.0, [2], rounds=[1] * 19)]
    fast = [Sample(10, 0.2, 0.5, [1], rounds=[3, 3, 3]), Sample(20, 0.2, 1.0, [3], rounds=[1])]
    row = measure.summarise({measure.PLAIN_ARM: plain, "fast": fast}, 3, sampled=False)["fast"]
    assert row["speedup"] == pytest.approx((0.1 + 0.2) / (0.05 + 0.05))
    assert (row["acceptance_length"], row["acceptance_by_position"], row["same_output"]) == (2, [0.75, 0.75, 0], 1)


def test_arms_take_turns():
    order = []
    arms = [
        SimpleNamespace(name=name, answer=lambda ids, _, name=name: order.append(f"{name}{ids[0]}")) for name in "ab"
    ]
    measure.interleaved(arms, [[0], [1], [2]], Options(), "")
    assert order == ["a0", "b0", "b1", "a1", "a2", "b2"]


def test_data_sets_are_worded_and_sampled_as_in_the_reference(run, exported, monkeypatch):
    rows = {
        "openai/gsm8k": [{"question": f"Q{n}"} for n in range(5)],
        "HuggingFaceH4/mt_bench_prompts": [{"prompt": ["One", "Two"]}],
    }
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=lambda path, name, split: rows[path]))
    ending = "\nPlease reason step by step, and put your final answer within \\boxed{}."
    assert [entry.prompt for entry in load_dataset("gsm8k", 2)] == [f"Q3{ending}", f"Q1{ending}"]
    flags = ("--baselines", "none", "--max-new-tokens", 4, "--json")
    results = json.loads(run("bench", exported(), "--dataset", "mt-bench", *flags).stdout)
    assert results["sets"]["mt-bench"]["ours, auto"]["answers"] == 2
    assert results["conditions"]["options"]["chat_template_kwargs"] == {"enable_thinking": False}
    assert "Cannot fetch" in run("bench", exported(), "--dataset", "mbpp", status=1).stderr


def test_the_stopwatch_may_stop_while_the_engine_waits_for_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "nvtx", SimpleNamespace(range_push=lambda name: None, range_pop=lambda: None))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    phases = Phases(torch.device("cuda"))
    with ExitStack() as benchmark:
        seconds = benchmark.enter_context(phases.timed())
        with phases("round"):
            with phases("draft"):
                pass
            monkeypatch.setattr(torch.cuda, "synchronize", benchmark.close)  # as the other thread would
    assert list(seconds) == ["round", "round/draft"]
    with phases("round"):
        assert not phases.is_timing
