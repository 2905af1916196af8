"""All the checks of a bundle on a backend, and those that follow an export and a build."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.util import find_spec

import torch

from dflash_trt.backends.base import Backend, explaining_memory_errors
from dflash_trt.backends.choice import Route
from dflash_trt.backends.onnxruntime.native.library import native_library
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import default_threads
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import EXPECTED, Bundle, Manifest
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.tables import read_tensors
from dflash_trt.verify.expected import CONTEXT
from dflash_trt.verify.graphs import Finding, GraphChecks
from dflash_trt.verify.rounds import check_rounds

MAX_EXPORT_CHECK_BYTES = 1 << 30  # ONNX Runtime holds all weights in memory, which export must not


def findings(bundle: Bundle, models: Models) -> list[Finding]:
    """Everything checked, up to and including the first fault."""
    found = []
    for finding in _all_findings(bundle, models):
        found.append(finding)
        if finding.verdict == "fault":
            break
    return found


def _all_findings(bundle: Bundle, models: Models) -> Iterator[Finding]:
    expected = read_tensors(bundle.path(EXPECTED))
    with models.backend.active():
        checks = GraphChecks(models, expected)
        found, logit_error = list(checks.run()), checks.logit_error
    del checks  # and its caches, before the rounds take their own
    yield from found
    yield from check_rounds(models, expected["tokens"][:CONTEXT].tolist(), logit_error)


@contextmanager
def compiling_our_kernels(manifest: Manifest) -> Iterator[None]:
    """Tracing keeps only one core busy, so another compiles what `check_export` and a first start will need."""
    with ThreadPoolExecutor(1) as pool:
        if _suits_onnxruntime(manifest):
            pool.submit(native_library)
        yield


def _suits_onnxruntime(manifest: Manifest) -> bool:
    return manifest.dtype == "float32" and find_spec("onnxruntime") is not None


def check_export(bundle: Bundle) -> None:
    """Run the new graphs on ONNX Runtime, where their type and size allow it."""
    size = sum(bundle.manifest.files[f"{graph}.weights"].size for graph in bundle.manifest.graphs)
    if size > MAX_EXPORT_CHECK_BYTES or not _suits_onnxruntime(bundle.manifest):
        log.info("The graphs are well-formed. `dflash-trt verify` checks their numbers.")
        return
    from dflash_trt.backends.onnxruntime.backend import OnnxRuntimeBackend

    _require_sound(bundle, OnnxRuntimeBackend(bundle, Limits(640, 1), default_threads()), "The exported graphs")


def check_engines(bundle: Bundle, engines: EngineSet, device: torch.device) -> None:
    log.info("Verifying the engines on this GPU.")
    route = Route(engines.record.target_backend, device, engines.record.limits, engines)
    with explaining_memory_errors(), closing(route.open(bundle, None, True, False)) as backend:
        _require_sound(bundle, backend, "The engines")


def _require_sound(bundle: Bundle, backend: Backend, what: str) -> None:
    if (last := findings(bundle, Models.on(backend, bundle, backend.limits))[-1]).verdict == "fault":
        raise DFlashError(
            f"{what} compute the wrong thing and were not kept ({last}). Try another dtype or --kv-inject."
        )
