"""The optional libraries as candidates of a trial."""

import pytest
import torch

from dflash_trt.ops import trials
from dflash_trt.ops.delta.library import FLA
from dflash_trt.ops.delta.operation import DeltaTrial
from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.experts.operation import ExpertsTrial
from dflash_trt.ops.operation import TORCH, TRITON
from dflash_trt.ops.product.library import HUMMING, HUMMING_INT8
from dflash_trt.ops.product.operation import PRODUCT, ProductTrial
from dflash_trt.quant.packed import MatrixFormat
from tests.support.stand_ins import cuda, libraries

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`doctor --full` tries the libraries themselves")
INT4 = MatrixFormat(kind="int4", group=64)


@pytest.fixture
def verdict(monkeypatch):
    """Where each library is faster than our kernel, and rounding the activations is faster still."""
    cuda.enable_kernels(monkeypatch)
    libraries.install(monkeypatch)
    monkeypatch.setattr(trials, "seconds", lambda run: {TORCH: 4, TRITON: 3, HUMMING_INT8: 1}.get(run.args[-1], 2))
    return lambda trial, **options: trials.verdict_on(trial, torch.float32, torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("trial", "library"),
    [
        *((ProductTrial(example.format, 8, 128), HUMMING) for example in PRODUCT.examples),
        (ExpertsTrial(INT4, 4, 2, 8, 64), HUMMING),
        (DeltaTrial(DeltaSpec(1, 16, 2, 16, 3)), FLA),
    ],
    ids=str,
)
def test_a_library_that_is_right_and_faster_is_used(verdict, trial, library):
    assert (found := verdict(trial)).candidate == library, found.reason


def test_activations_are_rounded_only_on_request(verdict):
    assert verdict(ProductTrial(INT4, 8, 64), may_round=True).candidate == HUMMING_INT8


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [("transform", None, "cannot run"), ("__call__", lambda _, x: x[:, :8], "other results")],
)
def test_a_library_that_fails_only_costs_speed(verdict, monkeypatch, method, fault, reason):
    monkeypatch.setattr(libraries.HummingLayer, method, fault)
    assert (found := verdict(ProductTrial(INT4, 8, 64))).candidate == TRITON and reason in found.reason
