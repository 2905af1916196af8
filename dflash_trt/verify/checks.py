"""All the checks of a bundle on a backend, and those that follow an export and a build."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.util import find_spec
from itertools import chain

from dflash_trt.backends.base import Backend, explaining_memory_errors
from dflash_trt.backends.deployment import Deployment
from dflash_trt.backends.onnxruntime.native.library import native_library
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import default_threads
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import EXPECTED, Bundle, Manifest
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.tables import read_tensors
from dflash_trt.verify.expected import CONTEXT
from dflash_trt.verify.graphs import Finding, GraphChecks
from dflash_trt.verify.rounds import check_rounds

MAX_EXPORT_CHECK_BYTES = 1 << 30  # ONNX Runtime holds all weights in memory, which export must not


def findings(bundle: Bundle, models: Models) -> list[Finding]:
    """Run all checks, and give their findings up to and including the first fault."""
    expected = read_tensors(bundle.path(EXPECTED))
    with models.backend.active():
        checks = GraphChecks(models, expected)
        of_graphs, logit_error = list(checks.run()), checks.logit_error
    del checks  # and its caches, before the rounds take their own
    found = []
    for finding in chain(of_graphs, check_rounds(models, expected["tokens"][:CONTEXT].tolist(), logit_error)):
        found.append(finding)
        if finding.verdict == "fault":
            break
    return found


@contextmanager
def compiling_our_kernels(manifest: Manifest) -> Iterator[None]:
    """Compile the CPU's kernels during the block, for `check_export` and a first start. Tracing leaves cores idle."""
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


def check_engines(bundle: Bundle, deployment: Deployment) -> None:
    log.info("Verifying the engines on this GPU.")
    with explaining_memory_errors(), closing(deployment.open(bundle)) as backend:
        _require_sound(bundle, backend, "The engines")


def _require_sound(bundle: Bundle, backend: Backend, what: str) -> None:
    if (last := findings(bundle, Models.on(backend, bundle, backend.limits))[-1]).verdict == "fault":
        raise DFlashError(
            f"{what} compute the wrong thing and were not kept ({last}). Try another dtype or --kv-inject."
        )
