"""What a start does after a failed capture or an illegal access, each of which spoils CUDA for its process."""

import gc
import os
import weakref
from contextlib import contextmanager

import pytest
import torch

from dflash_trt import DFlashError
from dflash_trt.backends.runner import GraphRunner
from dflash_trt.base import device
from dflash_trt.bundle.limits import Limits
from dflash_trt.ops.norm import norm
from dflash_trt.ops.norm.operation import NormProblem
from dflash_trt.ops.operation import TORCH
from tests.support.pairs import models_of
from tests.support.stand_ins import cuda


@pytest.fixture(autouse=True)
def _in_a_sound_process(monkeypatch, tmp_path):
    monkeypatch.setenv("DFLASH_TRT_CACHE", str(tmp_path))


def test_a_failed_capture_restores_the_stream_and_only_its_stage_goes_without_graphs(monkeypatch):
    """torch's own `graph` runs here, on streams that are names."""
    current, captured, alive = ["ours"], [], weakref.WeakSet()

    @contextmanager
    def on_stream(stream):
        before, current[0] = current[0], stream
        try:
            yield
        finally:
            current[0] = before

    class Graph:
        def capture_begin(self, *_, **__):
            alive.add(self)

        def capture_end(self):
            if captured[-1] == "target":
                raise RuntimeError("operation failed due to a previous error during capture")

    def run_both_stages():
        runner = GraphRunner(
            "torch", {}, Limits(64, 1).largest(3), Limits(64, 1), torch.device("meta"), cuda_graphs=True
        )
        for stage in ("target", "accept"):
            runner.run(runner, stage, None, lambda stage=stage: captured.append(stage) or ())
        return runner

    contexts = []  # which keeps the garbage collector from leaving one that torch has abandoned
    names = {"Stream": lambda _: "capturing", "current_stream": lambda _: current[0], "CUDAGraph": Graph}
    names |= {"stream": lambda stream: contexts.append(on_stream(stream)) or contexts[-1], "get_device_name": str}
    names |= dict.fromkeys(("synchronize", "empty_cache", "graph_pool_handle"), lambda: None)
    for name, stand_in in names.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr("dflash_trt.backends.runner.log.disabled", True)  # whose records would keep the error
    runner = run_both_stages()
    assert runner.failed_stages == ("target",) and current == ["ours"] and device.CaptureError.has_occurred
    gc.collect()
    assert len(alive) == 2  # destroying even the failed one would free the workspace of cuBLAS
    captured.clear()
    run_both_stages()  # as the next process
    assert captured == ["target", "accept", "accept"]


@pytest.fixture
def faulting_norm(monkeypatch):
    """The norm's kernel makes an illegal access. Gives the list of them, which a new process would find empty."""

    def synchronize():
        if faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fault(*_):
        faults.append(None)
        synchronize()

    faults = []
    cuda.enable_kernels(monkeypatch, only=NormProblem)
    monkeypatch.setattr(norm, "kernels_of", fault)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    return faults


def test_a_kernel_that_faults_is_named_and_left_out_of_the_next_start(exported, monkeypatch, request):
    folder, faults = exported(), request.getfixturevalue("faulting_norm")
    with pytest.raises(DFlashError, match="start again"):
        models_of(folder, "torch")
    faults.clear()
    choices = models_of(folder, "torch").backend.kernel_choices
    assert not faults and {choice.candidate for choice in choices.values()} == {TORCH}


@pytest.mark.parametrize(
    ("prompt", "restarts", "starts_again"), [(["Hi"], 0, True), (["Hi"], 4, False), (["--prompts", "-"], 0, False)]
)
def test_a_command_starts_again_unless_it_has_too_often_or_has_read_a_pipe(
    run, exported, monkeypatch, request, prompt, restarts, starts_again
):
    folder, environments = exported(), []
    request.getfixturevalue("faulting_norm")
    monkeypatch.setenv("_DFLASH_TRT_RESTARTS", str(restarts))
    monkeypatch.setattr(os, "execve", lambda program, arguments, environment: environments.append(environment))
    assert "start again" in run("generate", folder, *prompt, "--backend", "torch", status=1, stdin="Hi").stderr
    assert [environment["_DFLASH_TRT_RESTARTS"] for environment in environments] == ["1"] * starts_again
