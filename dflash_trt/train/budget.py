"""Sizes that suit a time limit, and what acceptance a drafter needs to pay for itself."""

import dataclasses
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dflash_trt.base.device import peak_flops
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_json_object, write_json
from dflash_trt.base.progress import log
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.layers.experts import StackedLinear
from dflash_trt.models.layers.linear import matrices
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.train.options import TrainOptions

ANSWER_SHARE = 0.4  # of --minutes
EFFICIENCY = 0.5  # of real work, against a large matrix product
ENOUGH_ANSWERS, ENOUGH_STEPS = 2000, 2000
ROUND_OVERHEAD = 0.15  # of verifying a few rows in place of one, and of the work between the graphs

_SHAPE = ("layers", "intermediate_size", "block_size")  # which a drafter that is continued has already
_THRIFTY = {"optimizer": "soap", "learning_rate": 2e-3, "distill": 0.5, "miss_weight": 0.3, "batch_size": 8}


def recorded_speed(record: Path) -> float | None:
    """Read the speed that a run measured, which it keeps so that it has the same sizes when it is resumed."""
    with suppress(DFlashError, KeyError):
        return float(read_json_object(record)["operations_a_second"])
    return None


def record_speed(record: Path, speed: float) -> None:
    write_json(record, {"operations_a_second": speed})


def measured_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Estimate the operations a second of real work."""
    return EFFICIENCY * peak_flops(device, dtype)


def weights_for_a_token(target: TargetSettings) -> int:
    """Count the weights that one row goes through, the head's included."""
    total = target.vocab_size * target.hidden_size
    for matrix in matrices(Manifest.planned(target, None, "float32").module("target")).values():
        experts = target.experts if isinstance(matrix, StackedLinear) else None
        total += matrix.weight.numel() * experts.chosen // experts.count if experts else matrix.weight.numel()
    return total


def answer_seconds(options: TrainOptions) -> float:
    return 60 * (options.answer_minutes or ANSWER_SHARE * (options.minutes or float("inf")))


def most_prompts(options: TrainOptions, target: TargetSettings, speed: float) -> int:
    """Give a cap on the prompts, far above what can be answered in the time. Tokenising more would only use it up."""
    tokens = speed * answer_seconds(options) / (2 * weights_for_a_token(target))
    return max(10_000, int(tokens / 16))


def sized_for_the_time(
    options: TrainOptions, given: Collection[str], target: TargetSettings, speed: float
) -> TrainOptions:
    """Fit options to the time. Without the paper's days of a GPU, a smaller drafter and shorter answers learn more."""
    tokens = speed * answer_seconds(options) / (2 * weights_for_a_token(target))
    length = next((size for size in (1024, 512, 256, 128) if tokens >= ENOUGH_ANSWERS * size), 64)

    def with_sizes(recipe: dict[str, Any]) -> TrainOptions:
        fixed = {*given, *(_SHAPE if options.init else ())}
        recipe = recipe | {"max_new_tokens": length}
        return dataclasses.replace(options, **{name: value for name, value in recipe.items() if name not in fixed})

    operations, width = speed * 60 * (options.minutes or 0) * (1 - ANSWER_SHARE), target.hidden_size
    smaller = [
        {},
        {"layers": 3, "anchors": 128, "loss_vocab": 8192, **_THRIFTY},
        {"layers": 2, "intermediate_size": 2 * width, "block_size": 8, "anchors": 48, "loss_vocab": 2048, **_THRIFTY},
        {"layers": 1, "intermediate_size": width, "block_size": 4, "anchors": 32, "loss_vocab": 1024, **_THRIFTY},
    ]
    candidates = [with_sizes(recipe) for recipe in smaller]
    sized = next((c for c in candidates if operations >= ENOUGH_STEPS * _step_operations(c, target)), candidates[-1])
    if changes := [
        f"--{name.replace('_', '-')} {new}" for name, new in vars(sized).items() if new != getattr(options, name)
    ]:
        log.info("To suit %g minutes on this device, using %s.", options.minutes, " ".join(changes))
    return sized


def _step_operations(options: TrainOptions, target: TargetSettings) -> float:
    width, layers = target.hidden_size, options.layers or 5
    body = layers * width * (4 * width + 3 * (options.intermediate_size or target.intermediate_size))
    rows = min(options.anchors, options.max_new_tokens) * (options.block_size or 16)
    return options.batch_size * rows * (6 * body + 4 * width * (options.loss_vocab or target.vocab_size))


def break_even(target: TargetSettings, drafter: DrafterSettings, shortlist: int | None) -> float:
    """Give the acceptance length below which a drafter only costs time, where reading the weights bounds a round."""
    body = sum(weight.numel() for weight in Manifest.planned(target, drafter, "float32").module("drafter").parameters())
    head = target.hidden_size * min(shortlist or target.vocab_size, target.vocab_size)
    return 1 + ROUND_OVERHEAD + (body + head) / weights_for_a_token(target)
