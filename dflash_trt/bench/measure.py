"""Running arms on the same prompts, interleaved, and reducing what they report."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from operator import truediv
from statistics import fmean
from typing import Any

import numpy as np

from dflash_trt.base.options import Options
from dflash_trt.base.progress import progress_bar
from dflash_trt.bench.arms import Arm, OurArm, Sample
from dflash_trt.runtime.answer import acceptance_by_position
from dflash_trt.text.pictures import tiles_of

PLAIN_ARM = "ours, no drafter"
Row = dict[str, Any]


def warm_up(arms: Sequence[Arm], prompt: list[int], options: Options) -> None:
    """Run every arm on the prompt backwards, so that no server has a measured one in its cache."""
    other = prompt if tiles_of(prompt) else prompt[::-1]  # only our own arms take pictures, and they cache nothing
    for arm in arms:
        arm.answer(other, dataclasses.replace(options, max_new_tokens=min(16, options.max_new_tokens or 16)))


def interleaved(
    arms: Sequence[Arm], prompts: Sequence[list[int]], options: Options, title: str
) -> dict[str, list[Sample]]:
    """Give each prompt to every arm before the next, in rotating order, so that drift touches all alike."""
    samples: dict[str, list[Sample]] = {arm.name: [] for arm in arms}
    with progress_bar(title, len(prompts) * len(arms), unit="answer", leave=False) as bar:
        for number, prompt in enumerate(prompts):
            seeded = dataclasses.replace(options, seed=(options.seed or 0) + number)
            for arm in islice(cycle(arms), number % len(arms), number % len(arms) + len(arms)):
                samples[arm.name].append(arm.answer(prompt, seeded))
                bar.update()
    return samples


def summarise(samples: dict[str, list[Sample]], depth: int, sampled: bool) -> dict[str, Row]:
    """Reduce each arm to a row, with the first as the baseline. Outputs are compared with ours without the drafter."""
    baseline, plain = next(iter(samples.values())), samples[PLAIN_ARM]
    rows = {}
    for name, answers in samples.items():
        rounds = [sample.rounds for sample in answers if sample.rounds]
        comparable = not sampled or name.startswith("ours")  # others draw their own random numbers
        rows[name] = {
            "answers": len(answers),
            "tokens": sum(sample.tokens for sample in answers),
            **_latencies(answers),
            "speedup": _ratio(baseline, answers),
            "speedup_p10_p90": _spread(_ratios(baseline, answers)),
            "speedup_over_plain": _ratio(plain, answers),
            "speedup_over_plain_p10_p90": _spread(_ratios(plain, answers)),
            "acceptance_length_p10_p90": _spread(list(map(fmean, rounds))),
            "acceptance_length": fmean(map(fmean, rounds)) if rounds else None,
            "acceptance_by_position": acceptance_by_position(rounds, depth) if rounds else None,
            "accepted_drafts": _by_source(answers) if name.startswith("ours") else None,
            "same_output": sum(map(_agree, plain, answers)) if comparable else None,
        }
    return rows


def under_load(
    arms: Sequence[Arm], new_prompt: Callable[[], list[int]], options: Options, concurrency: int
) -> dict[str, Row]:
    """Keep that many requests in flight. Arms take turns twice, the second time in reverse and on other prompts."""
    rates, samples = {arm.name: list[float]() for arm in arms}, {arm.name: list[Sample]() for arm in arms}
    with (
        ThreadPoolExecutor(concurrency) as pool,
        progress_bar(f"{concurrency} at once", 2 * len(arms), leave=False) as bar,
    ):
        for order in (arms, arms[::-1]):
            batch = [new_prompt() for _ in range(max(2 * concurrency, 4))]
            for arm in order:
                started, answers = time.perf_counter(), list(pool.map(arm.answer, batch, [options] * len(batch)))
                rates[arm.name].append(sum(sample.tokens for sample in answers) / (time.perf_counter() - started))
                samples[arm.name] += answers
                bar.update()
    return {
        name: {
            "tokens_per_s": fmean(rates[name]),
            "tokens_per_s_range": sorted(rates[name]),
            "speedup_over_plain": fmean(rates[name]) / fmean(rates[PLAIN_ARM]),
            "speedup_over_plain_range": sorted(map(truediv, rates[name], rates[PLAIN_ARM])),
            **_latencies(arm_samples),
        }
        for name, arm_samples in samples.items()
    }


def phase_shares(arm: OurArm, prompts: Sequence[list[int]], options: Options) -> Row:
    """Measure where a round's time goes. On a GPU this runs without CUDA graphs and waits after every phase."""
    with arm.engine.timed_phases() as seconds:
        rounds = sum(len(arm.engine.generate(prompt, options).rounds) for prompt in prompts)
    spent: dict[str, float] = defaultdict(float)
    for path, value in seconds.items():
        if path.startswith("round"):
            spent["host" if path == "round" else path.rpartition("/")[2]] += value
    total, phases = sum(spent.values()), dict(sorted(spent.items(), key=lambda item: -item[1]))
    return {
        "round_s": total / max(1, rounds),
        "shares": {name: value / total for name, value in phases.items()},
        "outside_graphs": sum(value / total for name, value in phases.items() if not name.endswith(" graph")),
    }


def _latencies(samples: list[Sample]) -> Row:
    first, cached = [sample.first_token_s for sample in samples], [sample.cached_tokens for sample in samples]
    prompt_tokens = sum(sample.prompt_tokens for sample in samples)
    return {
        "time_to_first_token_s": fmean(first),
        "time_to_first_token_s_p10_p90": _spread(first),
        "time_per_token_s": _token_s(samples),
        "time_per_token_s_p10_p90": _spread([sample.token_s for sample in samples]),
        "cached_prompt_share": None if None in cached else sum(filter(None, cached)) / prompt_tokens,
    }


def _spread(values: list[float]) -> list[float] | None:
    return np.percentile(values, [10, 90]).tolist() if values else None


def _ratios(baseline: list[Sample], samples: list[Sample]) -> list[float]:
    pairs = [(base.token_s, sample.token_s) for base, sample in zip(baseline, samples, strict=True)]
    return [base / token_s for base, token_s in pairs if base and token_s]  # a lone token takes no decoding


def _by_source(samples: list[Sample]) -> dict[str, int]:
    accepted = sum(count - 1 for sample in samples for count in sample.rounds or ())
    looked_up = sum(sample.looked_up or 0 for sample in samples)
    return {"drafter": accepted - looked_up, "lookup": looked_up}


def _token_s(samples: list[Sample]) -> float:
    return fmean(sample.token_s for sample in samples)


def _ratio(baseline: list[Sample], samples: list[Sample]) -> float | None:
    return _token_s(baseline) / _token_s(samples) if _token_s(samples) else None


def _agree(ours: Sample, other: Sample) -> bool:
    return ours.token_ids == other.token_ids if other.token_ids is not None else ours.text == other.text
