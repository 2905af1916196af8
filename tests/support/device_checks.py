"""Checks of the recorded rounds, on whatever device is here."""

from dflash_trt.base.machine import find_gpu
from dflash_trt.base.options import Options
from dflash_trt.engines.library import FULL, installed_flavours
from tests.support.pairs import recorded


def can_build_for_this_gpu():
    """TensorRT-RTX, which the tests install, takes only some GPUs."""
    if not (flavours := installed_flavours()):
        return False
    from dflash_trt.engines.toolchain import Toolchain

    return FULL in flavours or find_gpu().sm in Toolchain().offline_targets()


def check_recorded_rounds(models, name, prompts=slice(None)):
    rows = recorded(name)[prompts]
    with models.start("chain") as engine:
        results = list(engine.generate_many([row["prompt"] for row in rows], Options(max_new_tokens=48)))
    for result, row in zip(results, rows, strict=True):
        assert result.prompt_ids == row["prompt_ids"]
        assert result.token_ids == row["token_ids"]
        assert result.rounds[: len(row["rounds"])] == row["rounds"]
        assert sum(result.rounds) == len(result.token_ids) - 1


def check_recorded_tokens_with_trees(models, name):
    rows = recorded(name)
    with models.start("tree") as engine:
        results = list(engine.generate_many([row["prompt"] for row in rows], Options(max_new_tokens=48)))
    assert [result.token_ids for result in results] == [row["token_ids"] for row in rows]
    if name in (
        "gemma4",
        "qwen3_next",
    ):  # their drafters are surer than they say, so a tree spends its rows on alternatives
        return
    assert sum(len(result.rounds) for result in results) < sum(len(row["rounds"]) + 1 for row in rows)
