"""Checks of the recorded rounds, on whatever device is here."""

import os
import tempfile

from dflash_trt.base.device import find_gpu, is_gpu
from dflash_trt.base.options import Options
from dflash_trt.engines.library import FULL, TensorRt, installed_flavours
from dflash_trt.ops import autotune
from dflash_trt.ops.operation import TRITON
from tests.support.pairs import recorded


def can_build_for_this_gpu():
    """TensorRT-RTX, which the tests install, takes only some GPUs."""
    if not (flavours := installed_flavours()):
        return False
    return FULL in flavours or find_gpu().sm in TensorRt.installed().offline_sms


def prefer_our_kernels(monkeypatch):
    """On a GPU, let each kernel that is right win, since torch may well be faster at a tiny model's sizes."""
    if find_gpu():
        monkeypatch.setenv("DFLASH_TRT_CACHE", tempfile.mkdtemp(dir=os.environ["DFLASH_TRT_CACHE"]))
        monkeypatch.setattr(autotune, "graph_seconds", lambda work: 1.0 if work.args[-1] == TRITON else 2.0)


def assert_runs_our_kernels(backend):
    """On a GPU. A test that has silently taken the fallback would prove nothing about them."""
    if is_gpu(backend.device):
        assert {
            str(problem): choice for problem, choice in backend.kernel_choices.items() if choice.candidate != TRITON
        } == {}
        assert backend.kernel_choices and backend.runner.captures and not backend.runner.failed_stages


def prompts_of(rows):
    """A special token can be given only by its id, since a user's text stays text."""
    return [row.get("messages") or row["prompt_ids" if "<|endoftext|>" in row["prompt"] else "prompt"] for row in rows]


def as_long_as(rows):
    return Options(max_new_tokens=max(len(row["token_ids"]) for row in rows))


def check_recorded_rounds(models, name, prompts=slice(None)):
    rows = recorded(name)[prompts]
    with models.start("chain", len(rows[0]["drafts"][0]) + 1) as engine:
        results = list(engine.generate_many(prompts_of(rows), as_long_as(rows)))
    for result, row in zip(results, rows, strict=True):
        assert result.prompt_ids == row["prompt_ids"]
        assert result.token_ids == row["token_ids"]
        assert result.rounds[: len(row["rounds"])] == row["rounds"]
        assert sum(result.rounds) == len(result.token_ids) - 1


def check_recorded_tokens_with_trees(models, name):
    rows = recorded(name)
    with models.start("tree") as engine:
        results = list(engine.generate_many(prompts_of(rows), as_long_as(rows)))
    assert [result.token_ids for result in results] == [row["token_ids"] for row in rows]
    # These drafters are surer than they say, so a tree spends its rows on alternatives.
    if name in ("gemma4", "qwen3_next", "qwen3_5-vision"):
        return
    assert sum(len(result.rounds) for result in results) < sum(len(row["rounds"]) + 1 for row in rows)
