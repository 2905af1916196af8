"""Why a drafter accepts little. Correct text says nothing about it, since the target repairs any draft."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash_trt.base.options import Options
from dflash_trt.runtime.answer import acceptance_by_position
from dflash_trt.runtime.engine import Engine
from dflash_trt.runtime.loading import Models
from dflash_trt.text.prompts import Entry

NEW_TOKENS = 96
CHANCE_LEVEL = 0.1  # a trained drafter gets far more of its first drafts right than this


@dataclass(frozen=True)
class Diagnosis:
    acceptance_length: float
    by_position: list[float]
    notes: list[str]
    is_fault: bool


def diagnose(models: Models, entries: Sequence[Entry], raw: bool) -> Diagnosis:
    with models.start("chain") as engine:
        prompts = _encoded(engine, entries, raw, {})
        rounds = _rounds(engine, prompts)
        length, notes = _mean_length(rounds), []
        by_position = acceptance_by_position(rounds, models.backend.manifest.depth)
        if overflowed := engine.drafter_overflowed:
            notes.append("The drafter's logits were not finite. Export with --dtype bfloat16 or float32.")
        elif by_position[0] < CHANCE_LEVEL:
            notes.append(
                "Almost no draft is accepted. The drafter was probably trained for another target, such as the "
                "base model instead of its fine-tune, or on another kind of text. Check its model card, or train one."
            )
        for thinking in (False, True):
            if (reworded := _encoded(engine, entries, raw, {"enable_thinking": thinking})) != prompts:
                other = _mean_length(_rounds(engine, reworded))
                flag = "--thinking" if thinking else "--no-thinking"
                advice = f" The drafter suits that mode better: use {flag}." if other > 1.1 * length else ""
                notes.append(f"With {flag} the acceptance length is {other:.2f}.{advice}")
    return Diagnosis(length, by_position, notes, overflowed)


def _encoded(engine: Engine, entries: Sequence[Entry], raw: bool, template: dict[str, bool]) -> list[list[int]]:
    return [
        engine.encode(entry.prompt, Options(raw=raw, chat_template_kwargs=entry.template_options(template)))
        for entry in entries
    ]


def _rounds(engine: Engine, prompts: list[list[int]]) -> list[list[int]]:
    results = engine.generate_many(prompts, Options(max_new_tokens=NEW_TOKENS))
    return [result.rounds for result in results if result.rounds]


def _mean_length(rounds: list[list[int]]) -> float:
    return fmean(map(fmean, rounds)) if rounds else 1.0
