"""Tracing a model takes seconds, and many tests export the same one. So traces are kept in pytest's cache."""

import hashlib
from functools import cache
from importlib.metadata import version

import torch.fx.config
from filelock import FileLock
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dflash_trt.base.files import fingerprint
from dflash_trt.base.staging import staged_file
from dflash_trt.export import graph
from dflash_trt.models.settings import StackSettings
from tests.support.pairs import ROOT

trace_anew = graph.traced  # for tests that change the models' code while they run


# Settings that give weights their values or serve the round, and that no module reads as it runs.
NOT_TRACED = {"rope", "max_positions", "vocab_size", "logit_multiplier", "logit_cap"}


def _all_that_is_traced(module):
    def facts(part):
        own = {name: value for name, value in vars(part).items() if name[0] != "_" and name != "came_as"}
        settings = own.pop("settings", None)
        return (
            type(part),
            own,
            settings
            and settings.model_dump(
                include=StackSettings.model_fields.keys() | {"block_size", "drafts_from_anchor"}, exclude=NOT_TRACED
            ),
        )

    return repr(
        [list(map(facts, module.modules())), [(name, w.shape, w.dtype) for name, w in module.named_parameters()]]
    )


def keep_traces(folder):
    """A trace is reused only while the settings, the libraries and every file that it came from are the same."""
    parts = ("base", "quant", "ops", "models", "export")
    files = sorted(path for part in parts for path in (ROOT / "dflash_trt" / part).rglob("*.py"))
    files = [path for path in files if path.stem != "kernels"]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    libraries = [version(name) for name in ("torch", "onnx", "onnx-ir", "onnxscript")]

    def traced(module, signature):
        ports = repr([signature.all_inputs, signature.all_outputs])
        path = folder / fingerprint(code, libraries, _all_that_is_traced(module), ports)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with staged_file(path) as temporary:
                    temporary.write_bytes(trace_anew(module, signature))
        return path.read_bytes()

    graph.traced = traced
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))  # a second at every trace
    torch.fx.config.do_not_emit_stack_traces = True
