"""`doctor --full`: every kernel and backend checked here, and real sizes timed. No failure stops the rest."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from dflash_trt.api import build_engines, default_dtype, export_bundle
from dflash_trt.backends.choice import ENGINE_BACKENDS, obstacles
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import find_gpu, release_memory
from dflash_trt.base.progress import log
from dflash_trt.bench import toys
from dflash_trt.bench.floors import Peaks, times_beside_floors
from dflash_trt.bench.sizes import Configs, manifest_of, usual_models
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.ops.operation import Trial
from dflash_trt.ops.registry import OPERATIONS
from dflash_trt.ops.trials import verdict_on
from dflash_trt.quant.kinds import INT4
from dflash_trt.runtime.loading import BACKENDS, Models

PROMPT, CONTEXT = 12000, 32768  # an agent's first prompt, and a long conversation
TOY_PROMPT, TOY_CONTEXT = 100, 200
Report = dict[str, Any]


def checkup() -> Report:
    """A part that has failed has only a `failure`. On a CPU the sizes are a toy's."""
    gpu, name = find_gpu(), default_dtype()
    device, dtype = gpu.device if gpu else torch.device("cpu"), getattr(torch, name)
    trials = [trial for operation in OPERATIONS for trial in operation.examples]
    kernels = {str(trial): _attempt(str(trial), partial(_tried, trial, dtype, device)) for trial in trials}

    peaks = cache(partial(Peaks.measured, device, dtype))
    models = usual_models(name) if gpu else {"a toy hybrid": manifest_of(toys.HYBRID, name)}
    lengths = (PROMPT, CONTEXT) if gpu else (TOY_PROMPT, TOY_CONTEXT)
    timings = {
        label: _attempt(label, lambda own=manifest: times_beside_floors(own, device, peaks(), *lengths))  # type: ignore[misc]
        for label, manifest in models.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        backends = _backends(Path(folder), with_hybrid=bool(gpu))
    return {
        "peaks": _attempt("the peaks", lambda: vars(peaks())),
        "kernels": kernels,
        "timings": timings,
        "backends": backends,
    }


def _attempt(name: str, work: Callable[[], Report]) -> Report:
    log.info("Trying %s.", name)
    try:
        return work()
    except Exception as error:  # each library fails in its own way, and the report is there to say how
        return {"failure": f"{type(error).__name__}: {error!s:.500}"}
    finally:
        release_memory()


def _tried(trial: Trial, dtype: torch.dtype, device: torch.device) -> Report:
    return vars(verdict_on(trial, dtype, device, afresh=True))


def _backends(folder: Path, with_hybrid: bool) -> Report:
    @cache
    def exported(kind: str, dtype: str) -> Path:
        configs: Configs = toys.HYBRID if kind == "hybrid" else toys.DENSE
        pair, quantize = toys.write_pair(configs, folder / kind), INT4.name if kind == "hybrid" else None
        return export_bundle(*pair, folder / f"{kind}-{dtype}", dtype=dtype, quantize=quantize)

    def verified(backend: str, kind: str) -> Report:
        from dflash_trt.verify.checks import findings  # which needs ONNX, unlike the other parts

        bundle = exported(kind, "float32" if backend == "onnxruntime" else default_dtype())
        if backend in ENGINE_BACKENDS:
            build_engines(bundle, max_num_seqs=2, target_backend=backend)
        found = findings(Bundle.open(bundle), Models.open(Bundle.open(bundle), backend, max_num_seqs=2))
        if found[-1].verdict == "fault":
            raise DFlashError(str(found[-1]))
        return {"checks": list(map(str, found))}

    report = {}
    for backend in (name for name in BACKENDS[1:] if not obstacles(name)):
        for kind in ("dense", "hybrid") if with_hybrid and backend in ("tensorrt", "torch") else ("dense",):
            name = f"{backend} with a {kind} toy"
            report[name] = _attempt(name, partial(verified, backend, kind))
    return report
