"""`doctor`."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.files import write_json
from dflash_trt.base.versions import KERNEL_PACKAGES, VERSION, package_version
from dflash_trt.cli.common import print_table

if TYPE_CHECKING:
    from dflash_trt.startup.machine import Machine

EXTRAS = {"serve": "fastapi", "bench": "datasets", "dynamo": "ai-dynamo"}


@click.command()
@click.option("--full", is_flag=True, help="Also check every kernel and backend, and time models of real sizes.")
@click.option("--output", type=click.Path(path_type=Path, dir_okay=False), help="Write the report of --full as JSON.")
def doctor(full: bool, output: Path | None) -> None:
    """Show what is installed, which backends can run, and how to get the others."""
    if output and not full:
        raise click.UsageError("--output goes with --full.")
    from dflash_trt.startup.args import BACKENDS
    from dflash_trt.startup.machine import Machine

    machine = Machine.here()
    print_table("Machine", None, (hardware := _hardware(machine)).items())
    versions = {name: package_version(name) or "not installed" for name in ("transformers", "onnx", *KERNEL_PACKAGES)}
    print_table("Packages", None, versions.items())
    obstacles = {name: "\n".join(machine.obstacles(name)) for name in BACKENDS}
    print_table("Backends", None, [(name, "cannot run" if why else "can run", why) for name, why in obstacles.items()])
    install = 'in the checkout, run `pip install ".[{}]"`'.format
    extras = [(extra, "installed" if package_version(sign) else install(extra)) for extra, sign in EXTRAS.items()]
    print_table("Extras", None, extras)
    if full:
        _full_report({"version": VERSION, "machine": hardware, "packages": versions}, machine, output)
    else:
        _print_kernel_choices(machine)


def _hardware(machine: "Machine") -> dict[str, str]:
    import torch

    from dflash_trt.base.device import device_name, gpu_links
    from dflash_trt.base.machine import default_threads, processor_name

    host = {"Python": platform.python_version(), "CPU": f"{processor_name()}, {default_threads()} threads"}
    if not machine.gpu:
        reason = "" if torch.version.cuda else " (this torch is a CPU build)"
        return host | {"GPU": f"none that torch can use{reason}"}
    card = f"{device_name(machine.device)}, sm {machine.gpu.sm}, {machine.memory / 1e9:.0f} GB free"
    return host | {"GPU": card} | ({"Links": links} if (links := gpu_links()) else {})


def _print_kernel_choices(machine: "Machine") -> None:
    """Tune one example of each operation. Loading a bundle does the same at its own sizes, and `verify` shows that."""
    import torch

    from dflash_trt.base.device import default_dtype
    from dflash_trt.ops.autotune import choose_kernel
    from dflash_trt.ops.registry import OPERATIONS

    dtype = getattr(torch, default_dtype(machine.gpu))
    choices = {op.name: choose_kernel(op.examples[0], dtype, machine.device) for op in OPERATIONS if op.examples}
    rows = [(name, choice.candidate, choice.reason) for name, choice in choices.items()]
    print_table("Kernels, tried at the sizes of real models", None, rows)


def _full_report(report: dict[str, Any], machine: "Machine", output: Path | None) -> None:
    from dflash_trt.bench.checkup import checkup

    if output:  # so that a path that cannot be written shows before the wait
        write_json(output, report)
    for section, name, found in checkup(machine):
        report.setdefault(section, {})[name] = found
        if output:
            write_json(output, report)
    kernels = [(name, k.get("failure") or f"{k['candidate']}: {k['reason']}") for name, k in report["kernels"].items()]
    print_table("Kernels", None, kernels)
    checked = [(name, found.get("failure", "no fault found")) for name, found in report["backends"].items()]
    print_table("Backends, checked against Transformers", None, checked)
    for name, timing in report["timings"].items():
        if "failure" in timing:
            print_table(name, None, [(timing["failure"],)])
            continue
        rows = [(time["work"], _ms(time["seconds"]), _ms(time["floor_seconds"])) for time in timing["times"]]
        print_table(f"{name}, with random weights", ("Work", "Time", "Floor"), rows)
        if found := timing.get("throughput"):
            click.echo(
                f"At {found['tokens_a_round']} tokens a round, that is {found['tokens_a_second']:,.0f} a second."
            )
        for work, costs in timing.get("largest_costs_seconds", {}).items():
            largest = [(kernel, _ms(cost)) for kernel, cost in costs.items()]
            print_table(f"The largest costs of {work}", None, largest or [("none", "")])


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"
