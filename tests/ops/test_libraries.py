"""The optional libraries as candidates in autotuning."""

import pytest
import torch

from dflash_trt.base.device import CPU, CaptureError, Gpu
from dflash_trt.ops import autotune
from dflash_trt.ops.delta.library import FLA
from dflash_trt.ops.delta.operation import DeltaProblem
from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.experts.operation import ExpertsProblem
from dflash_trt.ops.gemm.library import HUMMING, HUMMING_FP4, HUMMING_FP8, HUMMING_INT8
from dflash_trt.ops.gemm.operation import GEMM, GemmProblem
from dflash_trt.ops.operation import TORCH, TRITON
from dflash_trt.quant.packed import MatrixFormat
from tests.support.stand_ins import cuda, libraries

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`doctor --full` tries the libraries themselves")
INT4 = MatrixFormat(kind="int4", group=64)


@pytest.fixture
def choose(monkeypatch):
    """Where each library is faster than our kernel, and rounding the activations is faster still."""
    cuda.enable_kernels(monkeypatch)
    libraries.install(monkeypatch)
    monkeypatch.setattr(autotune, "graph_seconds", lambda run: {TORCH: 4, TRITON: 3, HUMMING: 2}.get(run.args[-1], 1))
    return lambda problem, **options: autotune.choose_kernel(problem, torch.float32, torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("problem", "library"),
    [
        *((GemmProblem(example.format, 8, 128), HUMMING) for example in GEMM.examples),
        (ExpertsProblem(INT4, 4, 2, 8, 64), HUMMING),
        (DeltaProblem(DeltaSpec(1, 16, 2, 16, 3)), FLA),
    ],
    ids=str,
)
def test_a_library_that_is_right_and_faster_is_used(choose, problem, library):
    assert (found := choose(problem)).candidate == library, found.reason


@pytest.mark.parametrize("has_input_scale", [False, True])
@pytest.mark.parametrize(
    ("kind", "group", "sm", "expected"),
    [
        ("int4", 64, 86, HUMMING_INT8),
        ("fp8", None, 89, HUMMING_FP8),
        ("fp8", 128, 90, HUMMING_FP8),
        ("fp8", None, 86, HUMMING),
        ("fp4", 16, 120, HUMMING_FP4),
        ("fp4", 16, 90, HUMMING),
        ("fp4", 32, 120, HUMMING),
    ],
)
def test_on_request_activations_take_the_weights_precision(
    choose, monkeypatch, kind, group, sm, expected, has_input_scale
):
    monkeypatch.setattr("dflash_trt.ops.gemm.library.find_gpu", lambda: Gpu(CPU, sm))
    format = MatrixFormat(kind=kind, group=group)
    for problem in (
        GemmProblem(format, 64, 256, has_input_scale),
        ExpertsProblem(format, 2, 2, 64, 256, has_input_scale),
    ):
        assert choose(problem).candidate == HUMMING
        assert (found := choose(problem, quantize_activations=True)).candidate == expected, found.reason


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [("transform", None, "cannot run"), ("__call__", lambda _, x: x[:, :8], "other results")],
)
def test_a_library_that_fails_only_costs_speed_and_says_so(choose, monkeypatch, caplog, method, fault, reason):
    monkeypatch.setattr(libraries.HummingLayer, method, fault)
    assert (found := choose(GemmProblem(INT4, 8, 64))).candidate == TRITON and reason in found.reason
    assert found.failed == (HUMMING,) and reason in caplog.text


@pytest.mark.parametrize(
    ("error", "is_remembered"),
    [
        (OSError("No space left on device"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), False),
        (CaptureError("CUDA error: out of memory", None), False),
        (CaptureError("operation not permitted when stream is capturing", None), True),
        (None, True),  # wrong results
    ],
)
def test_only_lasting_failures_are_remembered(choose, monkeypatch, error, is_remembered):
    def fail(_, x):
        if error:
            raise error
        return x[:, :8]

    with monkeypatch.context() as patch:
        patch.setattr(libraries.HummingLayer, "__call__", fail)
        assert choose(GemmProblem(INT4, 8, 64)).candidate == TRITON
    assert choose(GemmProblem(INT4, 8, 64)).candidate == (TRITON if is_remembered else HUMMING)
