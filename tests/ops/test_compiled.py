"""Budgets for the machine code of every kernel, at the sizes of real models. NVIDIA's assembler needs no GPU."""

import json
import math
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from dflash_trt.bench.sizes import QWEN_27B, manifest_of
from dflash_trt.models.layers.linear import matrices
from dflash_trt.ops import launch
from dflash_trt.ops.operation import Random
from dflash_trt.ops.product import launches
from dflash_trt.ops.product.operation import random_matrix
from dflash_trt.ops.registry import OPERATIONS, PLUGIN_KERNELS
from tests.support.pairs import ROOT

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(pytestconfig.cache.mkdir("triton"))

    @cache
    def compile_for(sm):
        command = [sys.executable, "-m", "tests.support.compile_kernel", str(sm)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    return compile_for


@pytest.mark.parametrize("sm", [80, 86, 87, 89, 90, 120])
@pytest.mark.exhaustive(but=["89"])
def test_every_kernel_compiles_without_spills(compiled, sm):
    assert {kernel["operation"] for kernel in compiled(sm)} == {each.name for each in OPERATIONS} - {"rank_sum"}
    assert [kernel for kernel in compiled(sm) if kernel["spilled"]] == []
    stored = {kernel.source.partition(".")[2] for kernel in PLUGIN_KERNELS}
    for kernel in compiled(sm):  # TensorRT launches a stored kernel plainly, which allows less
        is_stored = kernel["kernel"] in stored
        assert kernel["shared"] <= (48 if is_stored else 99) << 10, kernel


def test_one_slot_of_qwen3_8b_fills_an_h100(compiled):
    first = next(kernel for kernel in compiled(89) if kernel["kernel"] == "attend_kernel")  # grids are an H100's
    assert math.prod(first["grid"]) >= 132 * 0.9


@pytest.mark.parametrize("sm", [86, 89])
@pytest.mark.parametrize(("kind", "most"), [("int4", 4), ("fp4", 6)])
@pytest.mark.exhaustive(but=["int4-4-89", "fp4-6-89"])
def test_instructions_for_each_weight_in_a_round(compiled, sm, kind, most):
    wanted = {"KIND": kind, "ROWS": 16, "HAS_ZEROS": False}
    (kernel,) = [
        k for k in compiled(sm) if k["kernel"] == "product_kernel" and wanted.items() <= k["constants"].items()
    ]
    weights_a_thread = kernel["constants"]["COLUMNS"] * kernel["constants"]["STEP"] / kernel["threads"]
    assert 1 < kernel["loop_instructions"] / weights_a_thread <= most


def test_every_large_product_of_the_27b_launches_128_blocks_on_a_4090(monkeypatch):
    grids, meta = [], torch.device("meta")

    class Noting:
        def __getitem__(self, grid):
            return lambda *_, **__: grids.append(math.prod(grid))

    monkeypatch.setattr(launch, "multiprocessors", lambda device: 128)
    monkeypatch.setattr(launch.kernels_of("product"), "product_kernel", Noting())
    target = manifest_of(QWEN_27B, quantize="int4").module("target")
    shapes = {(*matrix.weight.shape, matrix.format("int4")) for matrix in matrices(target).values()}
    for outputs, inputs, format in shapes:
        if outputs * inputs > 5_000_000:
            matrix = random_matrix(Random(meta), format, outputs, inputs, torch.bfloat16)
            launches.product(torch.empty(16, inputs, dtype=torch.bfloat16, device=meta), matrix)
    assert len(grids) >= 5 and min(grids) >= 128
