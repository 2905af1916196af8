"""`bench`."""

import json
from pathlib import Path
from typing import Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.base.staging import require_replaceable
from dflash_trt.bench.datasets import DATASETS, load_dataset
from dflash_trt.cli import common
from dflash_trt.text.prompt_files import read_prompts, refuse_large_files


@click.command()
@common.model_argument
@click.option("--prompts", multiple=True, metavar="FILE", help="A set of prompts. May be repeated.")
@common.prompts_format_option
@click.option(
    "--dataset", multiple=True, type=click.Choice(list(DATASETS)), help="A set of the DFlash paper. May be repeated."
)
@click.option(
    "--max-samples", type=common.POSITIVE, default=16, show_default=True, help="How many prompts to take from each set."
)
@click.option("--max-new-tokens", type=common.POSITIVE, default=128, show_default=True, help="The longest answer.")
@common.sampling_options
@common.raw_option
@click.option("--baselines", default="transformers,dflash", show_default=True, help="Which others to run, or none.")
@click.option(
    "--compare", default="", metavar="PLAN,...", help="Fixed settings as further arms, such as chain:4,tree:16+lookup."
)
@click.option(
    "--compare-draft", multiple=True, metavar="ID|DIR|mtp", help="Another drafter for the same MODEL. May be repeated."
)
@click.option("--base-url", help="An OpenAI-compatible server as a further arm.")
@click.option("--concurrency", type=common.Numbers(1), help="Also sweep over this many requests at once.")
@click.option("--context", type=common.Numbers(16), help="Also sweep over prompts of this many tokens.")
@click.option("--draft-cost", is_flag=True, help="Also time drafters of other depths and block sizes.")
@click.option("--against", type=click.Path(path_type=Path), help="A float32 bundle, to measure what quantising cost.")
@click.option(
    "--model", metavar="ID|DIR", help="The target's checkpoint, for the baselines.  [default: the one exported]"
)
@click.option("--output", type=click.Path(path_type=Path), help="Write JSON, Markdown and plots into this folder.")
@click.option("--json", "as_json", is_flag=True, help="Print the JSON instead of tables.")
@common.runtime_options
def bench(
    bundle: str, prompts: tuple[str, ...], dataset: tuple[str, ...], output: Path | None, as_json: bool, **flags: Any
) -> None:
    """Measure how much sooner the text comes, against plain decoding, Transformers and other servers.

    With a BUNDLE, --draft only tells the baselines where its drafter's checkpoint is now.
    """
    if not prompts and not dataset:
        raise click.UsageError("Give --prompts FILE or --dataset NAME.")
    baselines = [name.strip() for name in flags["baselines"].split(",") if name.strip() != "none"]
    if set(baselines) - {"transformers", "dflash"}:
        raise DFlashError(f"--baselines is {flags['baselines']!r}. Choose from transformers and dflash, or none.")
    refuse_large_files(prompts)

    from dflash_trt.base.device import release_memory
    from dflash_trt.bench import report, run
    from dflash_trt.bundle.limits import DEFAULT_LENGTH
    from dflash_trt.bundle.manifest import Bundle
    from dflash_trt.startup.args import EngineArgs
    from dflash_trt.startup.preparing import bundle_for, is_model

    if flags["compare_draft"] and not is_model(bundle):
        raise DFlashError(f"{bundle} is a bundle, which has one drafter. With --compare-draft, name the model.")
    if output:
        require_replaceable(output, report.is_report(output), "an earlier benchmark")
    count, stems = flags["max_samples"], [Path(path).stem for path in prompts]
    sets = {
        stem if [*stems, *dataset].count(stem) == 1 else path: read_prompts(path, flags["prompts_format"])[:count]
        for stem, path in zip(stems, prompts, strict=True)
    }
    sets |= {name: load_dataset(name, count) for name in dataset}
    if dataset and flags["thinking"] is None:  # as in the paper
        flags["thinking"] = False
    as_given = ("speculation", "verify_rows", "lookup", "base_url", "concurrency", "context", "draft_cost", "model")
    # For a bundle, --draft only says where the baselines find its drafter's checkpoint.
    baselines_draft = None if is_model(bundle) else flags.pop("draft")
    settings = run.Settings(
        options=common.request_options(flags),
        baselines=baselines,
        draft=baselines_draft,
        plans=[run.parse_plan(plan) for plan in flags["compare"].split(",") if plan],
        against=Bundle.open(flags["against"]) if flags["against"] else None,
        **{name: flags[name] for name in as_given},
    )
    longest = max(flags["context"] or [0]) + flags["max_new_tokens"]
    if flags["context"] and longest > DEFAULT_LENGTH and not flags["max_model_len"]:
        flags["max_model_len"] = longest
    slots = max(flags["concurrency"] or [1])
    others = [flags | {"draft": draft, "draft_revision": None} for draft in flags["compare_draft"]]
    for each in [flags, *others] if others else ():  # so that a drafter which does not suit is refused at once
        bundle_for(bundle, EngineArgs.from_flags(each, default_num_seqs=slots))
    results = run.benchmark(common.open_models(bundle, flags, slots), sets, settings)
    for other in others:  # in turn, since a card seldom holds a model twice
        release_memory()
        compared = run.benchmark(common.open_models(bundle, other, slots), sets, settings.for_our_arms_alone())
        results.setdefault("other_drafters", []).append(compared)

    if as_json:
        click.echo(json.dumps(results))
    else:
        for table in [report.conditions(results), *report.tables(results)]:
            common.print_table(*table)
    if output:
        report.write_report(output, results)
        log.info("Wrote %s.", output)
