"""CUDA graphs on a CPU: record the operations with their very tensors, undo them, and replay them later.

As on a GPU, a replay sees the tensors' current values and none of Python's, and reading a value while recording fails.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from dflash_trt.ops import autotune
from dflash_trt.ops.lookup import lookup
from dflash_trt.ops.operation import TORCH, Problem
from dflash_trt.ops.sampling import ranking
from dflash_trt.ops.tree import trees

HOST_READS = ("aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten.equal", "aten.lift_fresh")
recording = None


class Graph(TorchDispatchMode):
    replays = captures = 0

    def __init__(self):
        super().__init__()
        self.steps, self.undo = [], []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if str(function).startswith(HOST_READS):
            raise RuntimeError(f"{function} needs the host during capture")
        for place, schema in enumerate(function._schema.arguments):
            argument = arguments[place] if place < len(arguments) else keywords.get(schema.name)
            if schema.alias_info and schema.alias_info.is_write:
                self.undo.append((argument, argument.clone()))
        result = function(*arguments, **keywords)

        def step():
            for kept, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **keywords)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.steps.append(step)
        return result

    def replay(self):
        Graph.replays += 1
        for step in self.steps:
            step()


def launch(kernel, written):
    """Run work from outside torch, such as an engine, which changes the tensors `written`."""
    if recording is None:
        kernel()
        return
    recording.steps.append(kernel)
    with _disable_current_modes():
        recording.undo += [(tensor, tensor.clone()) for tensor in written]
        kernel()


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    global recording
    recording = graph
    Graph.captures += 1
    try:
        with graph:
            yield
    finally:
        recording = None
        for tensor, before in reversed(graph.undo):
            tensor.copy_(before)
        graph.undo.clear()


def enable_graphs(monkeypatch, backend):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    # As on a GPU without Triton.
    monkeypatch.setattr(ranking, "_max_on_host", lambda logits: logits.max(-1))
    monkeypatch.setattr(trees, "_tree_on_host", trees.tree_by_beams)
    monkeypatch.setattr(lookup, "_note_on_host", lookup.note_in_fixed_shapes)
    backend.runner.captures = True


def enable_kernels(monkeypatch, faster=True, only=Problem):
    """Let kernels stand trial on the CPU, in Triton's interpreter. Its times mean nothing, so `faster` decides."""

    def choose_kernel(problem, *where):
        return (
            autotune.choose_kernel(problem, *where)
            if isinstance(problem, only)
            else autotune.KernelChoice(TORCH, "left out")
        )

    monkeypatch.setattr(autotune, "obstacle", lambda device: None)
    monkeypatch.setattr("dflash_trt.backends.base.choose_kernel", choose_kernel)
    monkeypatch.setattr(autotune, "graph_seconds", lambda run: 1.0 if run.args[-1] == TORCH else 0.5 if faster else 2.0)
    monkeypatch.setenv("DFLASH_TRT_CACHE", tempfile.mkdtemp(dir=os.environ["DFLASH_TRT_CACHE"]))
    monkeypatch.setattr(autotune, "peak_bandwidth", lambda device: 1e9)
    monkeypatch.setattr("dflash_trt.ops.attention.operation.CONTEXT", 64)


def replace_everywhere(monkeypatch, name, function):
    """In every module of the package that has imported it. All are imported first, or a late one would keep it."""
    for module in ("api", "startup.building", "startup.exporting", "startup.inspection", "startup.sample"):
        import_module(f"dflash_trt.{module}")
    for module in [module for path, module in sys.modules.items() if path.startswith("dflash_trt.")]:
        if name in vars(module):
            monkeypatch.setattr(module, name, function)
