"""`export`, `build` and `verify`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.cli import common
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.text.prompt_files import read_prompts

if TYPE_CHECKING:
    from dflash_trt.bundle.manifest import Bundle

DIAGNOSED_PROMPTS = 16


@click.command()
@click.option("--model", required=True, metavar="ID|DIR", help="The model, as a Hugging Face id or a folder.")
@click.option(
    "--draft", metavar="ID|DIR|mtp", help="Its drafter, or mtp for its own head.  [default: none, for lookup alone]"
)
@click.option("--output", required=True, type=click.Path(path_type=Path), help="The bundle's folder.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16", "bfloat16"]),
    help="The type of weights and activations.  [default: bfloat16 with a GPU, float32 without]",
)
@click.option("--block-size", type=int, help="Draft smaller blocks than the drafter was trained with.")
@click.option("--quantize", type=click.Choice(QUANTIZE_CHOICES), help="Store the matrices quantised.")
@click.option(
    "--draft-vocab", type=int, help="Draft from this many tokens; 0 is all.  [default: the drafter's shortlist, if any]"
)
@common.revision_options
@common.variant_options
@click.option(
    "--trust-own-definition", is_flag=True, help="Go on if Transformers cannot run the model to compare with."
)
@common.config_option
def export(**flags: Any) -> None:
    """Write a model and its drafter as a bundle: a folder of ONNX graphs that the other commands take."""
    from dflash_trt.api import export_bundle

    folder = shlex.quote(str(export_bundle(**flags)))
    log.info(
        "Wrote %s. Next: `dflash-trt build %s` for TensorRT, or `dflash-trt generate %s Hello`.", folder, folder, folder
    )
    if flags["quantize"]:
        log.info("`dflash-trt bench %s --against FLOAT32_BUNDLE` measures what quantising cost.", folder)


def _compute_capability(_ctx: click.Context, _param: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    digits = value.lower().removeprefix("sm").lstrip("_").replace(".", "")
    if not (digits.isdecimal() and 2 <= len(digits) <= 3 and int(digits) >= 10):
        raise click.BadParameter(f"{value!r} is not a compute capability such as 89 or 8.9.")
    return int(digits)


@click.command()
@common.bundle_argument
@click.option(
    "--sm", callback=_compute_capability, help="Build for this compute capability, such as 89.  [default: this GPU's]"
)
@common.limit_options
@click.option(
    "--kv-inject",
    type=click.Choice(["plugin", "native"]),
    help="Our attention kernel, or TensorRT's own.  [default: the faster on this GPU]",
)
@common.choice_option(
    "--target-backend", ["tensorrt", "trtllm"], "Which library runs the model. The drafter always runs on TensorRT."
)
@click.option("--model", metavar="ID|DIR", help="For trtllm: the target's checkpoint.  [default: the one exported]")
@common.config_option
def build(**flags: Any) -> None:
    """Build a bundle's TensorRT engines."""
    from dflash_trt.api import build_engines

    log.info("Wrote %s.", build_engines(**flags))


@click.command()
@common.model_argument
@click.option("--prompts", metavar="FILE", help="Also diagnose the acceptance on the first 16 of these.")
@common.prompts_format_option
@common.raw_option
@common.runtime_options
def verify(bundle: str, prompts: str | None, raw: bool, **flags: Any) -> None:
    """Check a bundle's files, and its numbers on this device. Exits with 1 on a fault.

    For a MODEL, or a folder that `cache list` shows, it checks the cached bundle.
    """
    entries = read_prompts(prompts, flags["prompts_format"])[:DIAGNOSED_PROMPTS] if prompts else []

    from dflash_trt.base.device import find_gpu
    from dflash_trt.base.options import Options
    from dflash_trt.bundle.engine_sets import engine_sets
    from dflash_trt.engines.plugin import CacheCopies
    from dflash_trt.verify.acceptance import diagnose
    from dflash_trt.verify.checks import findings
    from dflash_trt.verify.expected import origin

    opened = _bundle_to_verify(bundle, flags)
    flags |= dict.fromkeys(("draft", "quantize", "revision", "draft_revision", "draft_window"))
    opened.require_intact(afresh=True)
    built = engine_sets(opened)
    for engines in built:
        engines.require_intact(afresh=True)
    slots = 2
    built = [engines for engines in built if engines.record.ranks == flags["tensor_parallel_size"]]
    if built and find_gpu():
        slots = max(engines.record.limits.max_num_seqs for engines in built)
        if flags["kv_cache_dtype"] == "auto" and flags["backend"] in ("auto", "tensorrt"):
            flags["kv_cache_dtype"] = built[0].record.limits.kv_cache_dtype
        if flags["backend"] == "auto":  # falling back to torch would pass engines that cannot even load
            flags["backend"] = built[0].record.target_backend
    models = common.open_models(opened.folder, flags, slots)
    with models.start("off", slots=1) as engine:
        common.encode_all(engine, entries, Options(raw=raw))
    found = findings(opened, models)
    rows = [("files", "hashes", "ok", "as recorded"), *((f.graph, f.check, f.verdict, f.detail) for f in found)]
    common.print_table(models.backend.description, ("Graph", "Check", "Verdict", "Detail"), rows)
    source = origin(opened) or "dflash-trt's own definition, not Transformers"
    click.echo(f"The target's stored results are from {source}. The drafter's are always dflash-trt's own.")
    if found[-1].verdict == "fault":
        raise DFlashError(
            f"The first fault is in {found[-1]}. Export or build again, with another dtype if it persists."
        )
    if any(finding.verdict == "near-tie" for finding in found):
        click.echo("A near-tie is rounding between two almost equal logits, not a fault.")
    for problem, choice in models.backend.kernel_choices.items():
        if find_gpu() or problem.on_the_host:
            click.echo(f"For {problem}, {choice.candidate} is used: {choice.reason}.")
    if CacheCopies.count:
        click.echo(f"TensorRT made the plugin copy a cache {CacheCopies.count} times. Build with --kv-inject native.")
    if entries:
        diagnosis = diagnose(models, entries, raw)
        shares = [(position, f"{share:.0%}") for position, share in enumerate(diagnosis.by_position, 1)]
        title = f"Acceptance length {diagnosis.acceptance_length:.2f}"
        common.print_table(title, ("Draft position", "Accepted"), shares)
        for note in diagnosis.notes:
            click.echo(note)
        if diagnosis.is_fault:
            raise DFlashError("The drafter overflows on these prompts.")
    if built and models.backend.name != "tensorrt":
        click.echo("The bundle's engines were not run. That takes their GPU, seen by torch; see `dflash-trt doctor`.")
    caveat = "" if origin(opened) else " A mistake in dflash-trt's own definition would not have shown."
    click.echo(f"No fault found with {models.backend.description}.{caveat}")


def _bundle_to_verify(source: str, flags: dict[str, Any]) -> "Bundle":
    from dflash_trt.base.device import default_dtype, find_gpu
    from dflash_trt.bundle.manifest import Bundle, is_bundle
    from dflash_trt.startup.args import EngineArgs
    from dflash_trt.startup.bundle_cache import CachedBundle, Variant, cached_as
    from dflash_trt.startup.preparing import bundle_for, cached_defaults, is_model

    args = EngineArgs.from_flags(flags)
    asks_for_a_variant = args.variant != Variant() if is_model(source) else args.variant.flags
    cached = [] if asks_for_a_variant or is_bundle(Path(source)) else cached_as(source)
    if len(cached) > 1 and (defaults := cached_defaults(source, args.variant, dtype := default_dtype(find_gpu()))):
        cached = [CachedBundle.of(source, defaults[0], dtype)]  # which a start would take
    if len(cached) > 1:
        names = ", ".join(bundle.folder.name for bundle in cached)
        raise DFlashError(f"{source} is cached more than once. Name one of {names}.")
    return Bundle.open(cached[0].folder if cached else bundle_for(source, args).folder)
