"""Every operation in bfloat16, by the check that decides whether a start may use its kernel."""

import pytest
import torch

from dflash_trt.base.device import CPU, find_gpu
from dflash_trt.ops import autotune
from dflash_trt.ops.attention.layout import AttentionSpec
from dflash_trt.ops.attention.operation import AttentionProblem
from dflash_trt.ops.delta.operation import CommitProblem, DeltaProblem
from dflash_trt.ops.delta.spec import DeltaSpec
from dflash_trt.ops.experts.operation import ExpertsProblem, MixingProblem
from dflash_trt.ops.gate.gate import GateSpec
from dflash_trt.ops.gate.operation import GateProblem
from dflash_trt.ops.gemm.operation import GEMM, GemmProblem
from dflash_trt.ops.indexer.indexer import IndexerSpec
from dflash_trt.ops.indexer.operation import IndexerProblem
from dflash_trt.ops.lookup.operation import LookupProblem
from dflash_trt.ops.norm.operation import NormProblem
from dflash_trt.ops.operation import TORCH, TRITON
from dflash_trt.ops.registry import OPERATIONS
from dflash_trt.ops.sampling.operation import SamplingProblem
from dflash_trt.ops.streams.operation import StreamsProblem
from dflash_trt.ops.tree.operation import TreeProblem

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = gpu.device if (gpu := find_gpu()) else CPU
PROBLEMS = [
    *(GemmProblem(example.format, 70, 256) for example in GEMM.examples),
    *(
        AttentionProblem(AttentionSpec(1e-6, 0.2, paged=True, rounded=rounded), 2, 1, 32, 16)
        for rounded in (False, True)
    ),
    AttentionProblem(AttentionSpec(0, 0.2, 24, ring=True, sinks=True), 2, 1, 32, 32),
    *(
        AttentionProblem(AttentionSpec(1e-6, 0.2, paged=True, rounded=rounded, chosen=19), 2, 1, 32, 16)
        for rounded in (False, True)
    ),
    IndexerProblem(IndexerSpec(4, 6, 1e-6), 3, 32, 16),
    StreamsProblem(3, 40, 24),
    DeltaProblem(DeltaSpec(1, 32, 2, 32, 3)),
    CommitProblem(DeltaSpec(1, 32, 2, 32, 3)),
    *(ExpertsProblem(format, 4, 2, 32, 128) for format in (None, GEMM.examples[0].format, GEMM.examples[-1].format)),
    MixingProblem(6, 3, 40),
    NormProblem(96),
    GateProblem(GateSpec("silu")),
    SamplingProblem(272),
    TreeProblem(),
    LookupProblem(),
]


def test_no_operation_is_left_out():
    assert {type(example) for operation in OPERATIONS for example in operation.examples} == set(map(type, PROBLEMS))


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_our_kernel_agrees_with_torch(problem, monkeypatch):
    monkeypatch.setattr("dflash_trt.ops.attention.operation.CONTEXT", 32768 if gpu else 64)
    torch.set_flush_denormal(False)  # as on a GPU. ONNX Runtime may have set it for this thread in an earlier test
    for case in problem.cases(torch.bfloat16, DEVICE):
        for found, expected in zip(case.work(TRITON), case.work(TORCH), strict=True):
            assert autotune._agree(found, expected, least_tolerance=0)
            assert not expected.is_floating_point() or not autotune._agree(found * 1.1, expected, least_tolerance=0)
