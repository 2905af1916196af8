"""`inspect` and `doctor`."""

import json
import platform
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import write_json
from dflash_trt.base.versions import VERSION, package_version
from dflash_trt.cli import common
from dflash_trt.quant.kinds import QUANTIZE_CHOICES

if TYPE_CHECKING:
    from dflash_trt.base.machine import Gpu
    from dflash_trt.ops.trials import Verdict

PACKAGES = (
    "torch",
    "transformers",
    "onnx",
    "onnxruntime",
    "triton",
    "fla-core",
    "humming-kernels",
    "polygraphy",
    "tensorrt",
    "tensorrt_rtx",
    "tensorrt_llm",
)
EXTRAS = {"serve": "fastapi", "bench": "datasets", "dynamo": "ai-dynamo"}


@click.command()
@click.argument("source", metavar="BUNDLE|DIR|ID")
@click.option("--draft", metavar="DIR|ID", help="Count this drafter too, and check that it suits the target.")
@click.option("--quantize", type=click.Choice(QUANTIZE_CHOICES), help="Count the matrices as quantised so.")
@click.option(
    "--gpu-memory",
    type=click.IntRange(1, 100_000),
    metavar="GB",
    help="Say whether it fits a card with this much memory, and if not, what would.",
)
@common.revision_options
@common.limit_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@common.config_option
def inspect(
    source: str,
    draft: str | None,
    quantize: str | None,
    revision: str | None,
    draft_revision: str | None,
    gpu_memory: int | None,
    max_model_len: int | None,
    max_num_seqs: int | None,
    max_total_tokens: int | None,
    kv_cache_dtype: str,
    tensor_parallel_size: int,
    as_json: bool,
) -> None:
    """Show a bundle's or a checkpoint's settings, and the memory that it needs. No weights are read."""
    from dflash_trt.bundle.limits import Limits, PoolWishes
    from dflash_trt.bundle.manifest import MANIFEST
    from dflash_trt.checkpoints.checkpoint import Checkpoint
    from dflash_trt.checkpoints.known import named_drafter
    from dflash_trt.runtime.sizing.choice import largest_limits
    from dflash_trt.runtime.sizing.summary import describe_bundle, describe_checkpoint, describe_memory, describe_pair

    if is_checkpoint := not (Path(source).expanduser() / MANIFEST).exists():
        config = Checkpoint(source, revision).config
        drafter = Checkpoint(draft, draft_revision).config if draft and named_drafter(draft) else None
        summary, footprint = describe_pair(config, drafter) if drafter else describe_checkpoint(config)
    elif draft or revision or draft_revision:
        raise DFlashError(f"{source} is a bundle, which has its drafter already. Leave out --draft and the revisions.")
    else:
        summary, footprint = describe_bundle(source)
    footprint = replace(footprint, quantization=quantize or footprint.quantization).among(tensor_parallel_size)
    newest: dict[str, Any] = next(iter(summary.get("engines", {}).values()), {})
    length, slots = max_model_len or newest.get("max_model_len"), max_num_seqs or newest.get("max_num_seqs")
    pool, gpu_bytes = PoolWishes(max_total_tokens, kv_cache_dtype), gpu_memory and gpu_memory * 10**9
    if is_checkpoint and gpu_bytes and not length:  # as `serve` would choose them
        limits = largest_limits(footprint, gpu_bytes, None, slots, pool)
    else:
        limits = Limits.resolve(footprint.stack, length, slots or 1, pool)
    summary = describe_memory(footprint, limits, gpu_bytes) | summary
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    for title, section in summary.items():
        rows = [(_label(name), _readable(name, value)) for name, value in section.items()]
        common.print_table(title.capitalize(), None, rows or [("none",)])


def _label(name: str) -> str:
    """A field's name in words. Anything else, such as an engine folder's name, stays as it is."""
    return name.removesuffix("_bytes").replace("_", " ") if name.isidentifier() else name


def _readable(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        return f"{value / 1e9:.2f} GB" if value >= 1e8 else f"{value / 1e6:.1f} MB"
    if name == "would_fit_with":
        return "\nor ".join(value) or "-"
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return ", ".join(_readable("", item) for item in value)
    return "-" if value is None else str(value)


@click.command()
@click.option("--full", is_flag=True, help="Also check every kernel and backend, and time models of real sizes.")
@click.option("--output", type=click.Path(path_type=Path, dir_okay=False), help="Write the report of --full as JSON.")
def doctor(full: bool, output: Path | None) -> None:
    """Show what is installed, which backends can run, and how to get the others."""
    if output and not full:
        raise click.UsageError("--output goes with --full.")
    import torch

    from dflash_trt.backends.choice import obstacles
    from dflash_trt.base.machine import default_threads, find_gpu, gpu_links, processor_name

    machine = [("Python", platform.python_version()), ("CPU", f"{processor_name()}, {default_threads()} threads")]
    if gpu := find_gpu():
        card = torch.cuda.get_device_properties(gpu.device)
        machine.append(("GPU", f"{card.name}, sm {gpu.sm}, {card.total_memory / 1e9:.0f} GB"))
        machine += [("Links", links)] if (links := gpu_links()) else []
    else:
        machine.append(
            ("GPU", "none that torch can use" + ("" if torch.version.cuda else " (this torch is a CPU build)"))
        )
    common.print_table("Machine", None, machine)
    versions = {name: package_version(name) or "not installed" for name in PACKAGES}
    common.print_table("Packages", None, versions.items())
    backends = [(name, obstacles(name)) for name in ("tensorrt", "trtllm", "onnxruntime", "torch")]
    common.print_table(
        "Backends", None, [(name, "cannot run" if found else "can run", "\n".join(found)) for name, found in backends]
    )
    if not full:
        paths = [(name, v.candidate, v.reason) for name, v in _kernel_verdicts(gpu).items()]
        common.print_table("Kernels, tried at the sizes of real models", None, paths)
    install = 'in the checkout, run `pip install ".[{}]"`'.format
    common.print_table(
        "Extras",
        None,
        [(extra, "installed" if package_version(sign) else install(extra)) for extra, sign in EXTRAS.items()],
    )
    if full:
        _full_report({"version": VERSION, "machine": dict(machine), "packages": versions}, output)


def _full_report(heading: dict[str, Any], output: Path | None) -> None:
    from dflash_trt.bench.checkup import checkup

    if output:  # so that a path that cannot be written shows before the wait
        write_json(output, heading)
    report = heading | checkup()
    if output:
        write_json(output, report)
    common.print_table("Kernels", None, [(name, ": ".join(own.values())) for name, own in report["kernels"].items()])
    for name, timing in report["timings"].items():
        if "failure" in timing:
            common.print_table(name, None, [(timing["failure"],)])
            continue
        rows = [(own["work"], _ms(own["seconds"]), _ms(own["floor_seconds"])) for own in timing["times"]]
        common.print_table(f"{name}, with random weights", ("Work", "Time", "Floor"), rows)
        for work, costs in timing["largest_costs_seconds"].items():
            largest = [(kernel, _ms(cost)) for kernel, cost in costs.items()]
            common.print_table(f"The largest costs of {work}", None, largest or [("none", "")])
    checked = [(name, own.get("failure", "no fault found")) for name, own in report["backends"].items()]
    common.print_table("Backends, checked against Transformers", None, checked)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _kernel_verdicts(gpu: "Gpu | None") -> dict[str, "Verdict"]:
    """Loading a bundle makes the same trials at its own sizes, and `verify` shows those."""
    import torch

    from dflash_trt.ops.registry import OPERATIONS
    from dflash_trt.ops.trials import verdict_on

    device = gpu.device if gpu else torch.device("cpu")
    return {own.name: verdict_on(trial, torch.float16, device) for own in OPERATIONS for trial in own.examples[:1]}
