"""`doctor --full`: every kernel and backend checked here, and real sizes timed. No failure stops the rest."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from dflash_trt.api import build_engines, export_bundle
from dflash_trt.base.device import default_dtype
from dflash_trt.base.errors import DFlashError, reason_of
from dflash_trt.base.progress import log
from dflash_trt.bench import toys
from dflash_trt.bench.crowd import Traffic, crowd_times
from dflash_trt.bench.floors import Lengths, times_beside_floors
from dflash_trt.bench.sizes import manifest_of, usual_models
from dflash_trt.bundle.limits import KV_CACHE_DTYPES
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.ops.autotune import choose_kernel
from dflash_trt.ops.operation import Problem
from dflash_trt.ops.registry import OPERATIONS
from dflash_trt.quant.kinds import INT4
from dflash_trt.startup.args import BACKENDS, ENGINE_BACKENDS, EngineArgs
from dflash_trt.startup.launch import open_models
from dflash_trt.startup.machine import Machine

LENGTHS, TRAFFIC = Lengths(), Traffic()
TOY_LENGTHS, TOY_TRAFFIC = Lengths(50, 100, 200), Traffic(8, 20, 6)
LONGEST_PART_S, ENDING_S = 900, 20  # after which a part is taken to hang
Report = dict[str, Any]
Part = Callable[[], Report]


def checkup(machine: Machine) -> Iterator[tuple[str, str, Report]]:
    """Yield each part's section, name and report as it ends. One that has failed has only a `failure`."""
    with tempfile.TemporaryDirectory() as folder:
        for section, name, part in parts(machine, Path(folder)):
            log.info("Trying %s.", name)
            yield section, name, _in_its_own_process(part)


def parts(machine: Machine, folder: Path) -> Iterator[tuple[str, str, Part]]:
    """List the parts, the most telling first. On a CPU the sizes are a toy's."""
    device, dtype = machine.device, default_dtype(machine.gpu)
    for problem in (problem for operation in OPERATIONS for problem in operation.examples):
        yield "kernels", str(problem), partial(_tuned, problem, dtype, device)
    for backend in (name for name in reversed(BACKENDS) if not machine.obstacles(name)):
        for kind in ("dense", "hybrid") if machine.gpu and backend in ("tensorrt", "torch") else ("dense",):
            its_dtype = "float32" if backend == "onnxruntime" else dtype
            yield "backends", f"{backend} with a {kind} toy", partial(_verified, backend, kind, its_dtype, folder)
    models = usual_models(dtype) if machine.gpu else {"a toy hybrid": manifest_of(toys.HYBRID, dtype)}
    lengths, traffic = (LENGTHS, TRAFFIC) if machine.gpu else (TOY_LENGTHS, TOY_TRAFFIC)
    name, manifest = next(iter(models.items()))
    yield "timings", f"{name} with {traffic.requests} requests", partial(crowd_times, manifest, device, traffic)
    for cache_type, (name, manifest) in product(KV_CACHE_DTYPES, models.items()):
        name += ", with an int8 cache" * (cache_type != "auto")
        yield "timings", name, partial(times_beside_floors, manifest, device, lengths, cache_type)


def _in_its_own_process(part: Part) -> Report:
    """Run a part where its crash or illegal access can spoil no other."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that torch is imported once
    (receiving, sending), report = context.Pipe(duplex=False), None
    with sending:
        (process := context.Process(target=_report, args=(part, sending))).start()
    try:
        if not receiving.poll(LONGEST_PART_S):
            return {"failure": f"It hung for {LONGEST_PART_S} s."}
        with suppress(EOFError):
            report = receiving.recv()
        process.join(ENDING_S)
        return report or {"failure": f"Its process crashed, with the status {process.exitcode}."}
    finally:
        process.kill()
        process.join()


def _report(part: Part, connection: Connection) -> None:
    try:
        connection.send(part())
    except Exception as error:  # each library fails in its own way, and the report is there to say how
        connection.send({"failure": reason_of(error)})


def _tuned(problem: Problem, dtype: str, device: torch.device) -> Report:
    return vars(choose_kernel(problem, getattr(torch, dtype), device, afresh=True))


def _verified(backend: str, kind: str, dtype: str, folder: Path) -> Report:
    from dflash_trt.verify.checks import findings  # which needs ONNX, unlike the other parts

    if not (output := folder / f"{kind}-{dtype}").exists():
        pair = toys.write_pair(toys.HYBRID if kind == "hybrid" else toys.DENSE, folder / kind)
        export_bundle(*pair, output, dtype=dtype, quantize=INT4.name if kind == "hybrid" else None)
    if backend in ENGINE_BACKENDS:
        build_engines(output, max_num_seqs=2, target_backend=backend)
    bundle = Bundle.open(output)
    found = findings(bundle, open_models(bundle, EngineArgs(backend=backend, max_num_seqs=2)))
    if found[-1].verdict == "fault":
        raise DFlashError(str(found[-1]))
    return {"checks": list(map(str, found))}
