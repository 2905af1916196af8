"""Tracing a model takes seconds, and many tests export the same one. So traces are kept in pytest's cache."""

import hashlib
from importlib.metadata import version

from dflash_trt.base.files import fingerprint
from dflash_trt.base.staging import staged_file
from dflash_trt.export import graph
from tests.support.pairs import ROOT

trace_anew = graph.traced  # for tests that change the models' code while they run


def keep_traces(folder):
    """A trace is reused only while the settings, the libraries and every file that it came from are the same."""
    parts = ("base", "quant", "ops", "models", "export")
    files = sorted(path for part in parts for path in (ROOT / "dflash_trt" / part).rglob("*.py"))
    files = [path for path in files if path.stem != "kernels"]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    libraries = [version(name) for name in ("torch", "onnx-ir", "onnxscript")]

    def traced(module, signature):
        facts = repr([getattr(module, name, None) for name in ("settings", "taps")])
        path = folder / fingerprint(code, libraries, repr(module), facts, repr(signature))
        if not path.exists():
            with staged_file(path) as temporary:
                temporary.write_bytes(trace_anew(module, signature))
        return path.read_bytes()

    graph.traced = traced
