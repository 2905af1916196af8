"""A whole benchmark: which arms, on which prompts, and the sweeps that were asked for."""

import dataclasses
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import DFlashError, RequestError, reason_of
from dflash_trt.base.machine import processor_name
from dflash_trt.base.options import Options
from dflash_trt.base.progress import log
from dflash_trt.base.versions import VERSION, package_version
from dflash_trt.bench import measure
from dflash_trt.bench.arms import Arm, OurArm, ReferenceArm, ServerArm, TransformersArm
from dflash_trt.bench.quality import quantisation_cost
from dflash_trt.bench.synthetic import draft_costs
from dflash_trt.bundle.manifest import Bundle, Source
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import target_settings
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.mtp import Mtp
from dflash_trt.runtime.engine import Engine
from dflash_trt.runtime.loading import Models
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.launch import open_models
from dflash_trt.text.pictures import tiles_of
from dflash_trt.text.prompts import Entry

LONG_PROMPTS = 2  # for each context length

Setting = tuple[str, int | None, bool | None]  # the speculation, the rows to verify, and lookup


@dataclass(frozen=True)
class Settings:
    options: Options
    speculation: str = "auto"
    verify_rows: int | None = None
    lookup: bool | None = None
    baselines: Sequence[str] = ()
    plans: Sequence[Setting] = ()
    base_url: str | None = None
    concurrency: Sequence[int] | None = None
    context: Sequence[int] | None = None
    draft_cost: bool = False
    against: Bundle | None = None
    model: str | None = None
    draft: str | None = None
    profile: bool = True

    def for_our_arms_alone(self) -> "Settings":
        plans = self.speculation, self.verify_rows, self.lookup
        return Settings(self.options, *plans, plans=self.plans, context=self.context, profile=False)


def parse_plan(text: str) -> Setting:
    if not (match := re.fullmatch(r"(?:(auto)|(chain|tree)(?::(\d{1,3}))?)([+-]lookup)?", text.strip())):
        raise DFlashError(
            f"--compare has {text!r}. Write plans as chain, tree, chain:4, tree:16+lookup or auto-lookup."
        )
    return match[1] or match[2], int(match[3]) if match[3] else None, match[4] == "+lookup" if match[4] else None


def _arm_name(speculation: str, rows: int | None, lookup: bool | None) -> str:
    if speculation == "off":
        return measure.PLAIN_ARM
    return f"ours, {speculation}" + (f":{rows}" if rows else "") + {None: "", True: "+lookup", False: "-lookup"}[lookup]


def benchmark(models: Models, sets: dict[str, list[Entry]], settings: Settings) -> dict[str, Any]:
    options, manifest = settings.options, models.backend.manifest
    if settings.draft_cost and (not manifest.drafter or isinstance(manifest.drafter, Mtp)):
        raise DFlashError("This bundle has no block drafter to time. Leave out --draft-cost.")
    models.backend.share_state()  # or every arm would take the memory of a whole server
    with ExitStack() as stack:
        ours = []
        wanted = [("off", None, None), (settings.speculation, settings.verify_rows, settings.lookup), *settings.plans]
        for name, (speculation, rows, lookup) in {_arm_name(*setting): setting for setting in wanted}.items():
            # Every answer is to pay for its own prefill.
            engine = models.start(speculation, rows, lookup=lookup, prefix_caching=False)
            ours.append(OurArm(name, stack.enter_context(engine)))
        main = ours[min(1, len(ours) - 1)]
        prompts = {
            name: [ids for entry in entries for ids in _turns(main.engine, entry, options)]
            for name, entries in sets.items()
        }
        others = settings.baselines or settings.base_url or settings.concurrency or settings.context or settings.against
        if others and any(tiles_of(ids) for group in prompts.values() for ids in group):
            raise DFlashError(
                "Only our own arms take pictures, one request at a time. Give --baselines none, and no sweep."
            )
        first = next(iter(prompts.values()))
        long = {length: _long_prompts(main.engine, first, length, options) for length in settings.context or ()}
        servers = [ServerArm(settings.base_url)] if settings.base_url else []
        arms = [*_baselines(models, settings), *ours, *servers]
        measure.warm_up(arms, first[-1], options)

        def compare(ids: list[list[int]], title: str, how: Options = options) -> dict[str, Any]:
            return measure.summarise(measure.interleaved(arms, ids, how, title), manifest.depth, how.temperature > 0)

        results: dict[str, Any] = {
            "conditions": _conditions(models, options) | {"servers": {arm.name: arm.description for arm in servers}},
            "sets": {name: compare(ids, name) for name, ids in prompts.items()},
        }
        if settings.profile:
            results["phases"] = {"arm": main.name, **measure.phase_shares(main, first[:2], options)}
        if settings.concurrency:
            concurrent = [arm for arm in arms if arm.takes_concurrent_requests]
            new_prompt = _numbered(main.engine, first).__next__
            results["concurrency"] = {
                str(n): measure.under_load(concurrent, new_prompt, options, n) for n in settings.concurrency
            }
        if long:
            whole = dataclasses.replace(options, ignore_eos=True)
            results["context"] = {str(length): compare(ids, f"{length} tokens", whole) for length, ids in long.items()}
    if settings.draft_cost:
        results["draft_cost"] = draft_costs(manifest, models.backend.device)
    if settings.against:
        exact = open_models(settings.against, EngineArgs(max_model_len=models.limits.max_model_len))
        everything = [ids for group in prompts.values() for ids in group]
        results["quantisation"] = quantisation_cost(models, exact, everything, options.max_new_tokens)
    return results


def _turns(engine: Engine, entry: Entry, options: Options) -> list[list[int]]:
    """Make a prompt for each of the user's turns. Later ones have our answers as history, as in the reference."""
    options = dataclasses.replace(options, chat_template_kwargs=entry.template_options(options.chat_template_kwargs))
    try:
        prompts = [engine.encode(entry.prompt, options)]
        history: Any = [{"role": "user", "content": entry.prompt}] if isinstance(entry.prompt, str) else [*entry.prompt]
        for turn in entry.later_turns:
            answer = engine.generate(prompts[-1], options).text
            history += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
            prompts.append(engine.encode(history, options))
    except RequestError as error:
        raise DFlashError(f"{entry.origin}: {error}") from None
    return prompts


def _numbered(engine: Engine, prompts: list[list[int]]) -> Iterator[list[int]]:
    """Yield the prompts over and over, each after a number of its own, so that no prefix cache has seen it."""
    for number, prompt in enumerate(cycle(prompts), secrets.randbelow(10**4)):
        yield (engine.tokenizer.continuation(f"{number}"[::-1] + "\n") + prompt)[: engine.max_model_len - 1]


def _long_prompts(engine: Engine, prompts: list[list[int]], length: int, options: Options) -> list[list[int]]:
    """Lengthen prompts by putting the others before them, since random tokens would distort acceptance."""
    if length + (options.max_new_tokens or 1) > engine.max_model_len:
        raise DFlashError(
            f"--context {length} and the answer exceed the limit of {engine.max_model_len}. Raise --max-model-len."
        )
    filler = list(islice(cycle(token for prompt in reversed(prompts) for token in prompt), length))
    return [(filler + prompt)[-length:] for prompt in prompts[:LONG_PROMPTS]]


def _baselines(models: Models, settings: Settings) -> list[Arm]:
    def checkpoint(given: str | None, source: Source, flag: str) -> Checkpoint:
        try:
            return Checkpoint(given) if given else Checkpoint(source.name, source.revision)
        except DFlashError as error:
            raise DFlashError(
                f"The baselines need the checkpoint: name it with {flag}, or use --baselines none. {error}"
            ) from None

    if not settings.baselines:
        return []
    manifest = models.backend.manifest
    model = checkpoint(settings.model, manifest.target_source, "--model")
    if not target_settings(model.config).is_like(manifest.target):
        raise DFlashError(f"{model.source} is not the bundle's target. Give --model the one it was exported from.")
    target = TransformersArm(model, models.backend, models.suppressed)
    arms: list[Arm] = [target] if "transformers" in settings.baselines else []
    if "dflash" in settings.baselines and (drafter := manifest.drafter) and (source := manifest.drafter_source):
        if not find_spec("dflash"):
            log.info("The authors' package is left out. To compare with it, run `pip install --no-deps dflash`.")
        elif not _package_runs(drafter) or settings.options.min_p:
            log.info("The authors' package is left out: it does not implement this drafter's layout, or min-p.")
        else:
            arms += _reference_if_it_runs(checkpoint(settings.draft, source, "--draft"), target, models.backend)
    return arms


def _reference_if_it_runs(drafter: Checkpoint, target: TransformersArm, backend: Backend) -> list[Arm]:
    arm = ReferenceArm(drafter, target, backend)
    try:
        arm.answer([0, 1, 2], Options(max_new_tokens=4, ignore_eos=True))
    except Exception as error:  # it fails in its own way on each family that it does not know
        log.info("The authors' package is left out, since it fails on this target. %s", reason_of(error))
        return []
    return [arm]


def _package_runs(drafter: DrafterSettings) -> bool:
    has_its_class = hasattr(import_module("dflash.model"), drafter.architectures[0])
    return has_its_class and not (drafter.head_vocab_size or drafter.drafts_from_anchor or drafter.interleaved_rope)


def _conditions(models: Models, options: Options) -> dict[str, Any]:
    manifest = models.backend.manifest
    packages = {"torch", "transformers", "dflash", "triton", models.backend.name, f"{models.backend.name}_rtx"}
    installed = {name: version for name in sorted(packages) if (version := package_version(name))}
    return {
        "date": date.today().isoformat(),
        "model": _named(manifest.target_source),
        "drafter": _named(manifest.drafter_source) if manifest.drafter_source else None,
        "limits": {"max_model_len": models.limits.max_model_len, "max_num_seqs": models.limits.max_num_seqs},
        "backend": models.backend.description,
        "cpu": processor_name(),
        "dtype": manifest.dtype,
        "quantization": manifest.quantization,
        "block_size": manifest.drafter.block_size if manifest.drafter else None,
        "options": dataclasses.asdict(options),
        "versions": {"dflash-trt": VERSION, **installed},
    }


def _named(source: Source) -> str:
    return f"{source.shared_name} at {source.revision[:8]}" if source.revision else source.shared_name
