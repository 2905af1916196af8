"""`inspect`."""

import json
from typing import Any

import click

from dflash_trt.cli import common
from dflash_trt.quant.kinds import QUANTIZE_CHOICES

_TITLES = {"deployment": "What `serve` would run here", "memory": "Memory on a GPU"}


@click.command()
@click.argument("source", metavar="BUNDLE|DIR|ID")
@click.option("--draft", metavar="DIR|ID|mtp", help="The drafter, or none.  [default: a known one, or mtp]")
@click.option("--quantize", type=click.Choice(QUANTIZE_CHOICES), help="Count the matrices as quantised so.")
@click.option(
    "--gpu-memory",
    type=click.IntRange(1, 100_000),
    metavar="GB",
    help="Say whether it fits a card with this much memory, and if not, what would.",
)
@common.revision_options
@common.variant_options
@common.backend_option
@common.limit_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@common.config_option
def inspect(source: str, gpu_memory: int | None, as_json: bool, **flags: Any) -> None:
    """Show how `serve` would run a bundle or a checkpoint, its settings, and its memory. No weights are read."""
    from dflash_trt.startup.args import EngineArgs
    from dflash_trt.startup.inspection import inspection

    args = EngineArgs.from_flags(flags, default_num_seqs=None)
    summary = inspection(source, args, gpu_memory and gpu_memory * 10**9)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    for title, section in summary.items():
        rows = [(_label(name), _readable(name, value)) for name, value in section.items()]
        common.print_table(_TITLES.get(title, title.capitalize()), None, rows or [("none",)])


def _label(name: str) -> str:
    """Put a field's name into words. Anything else, such as an engine folder's name, stays as it is."""
    return name.removesuffix("_bytes").replace("_", " ") if name.isidentifier() else name


def _readable(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        return f"{value / 1e9:.2f} GB" if value >= 1e8 else f"{value / 1e6:.1f} MB"
    if name == "would_fit_with":
        return "\nor ".join(value) or "-"
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return ", ".join(_readable("", item) for item in value) or "-"
    return "-" if value is None else str(value)
