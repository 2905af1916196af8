"""Budgets for the machine code of every kernel, at the sizes of real models. NVIDIA's assembler needs no GPU."""

import json
import math
import os
import subprocess
import sys
from functools import cache
from itertools import product

import pytest
import torch

from dflash_trt.bench.sizes import QWEN_27B, manifest_of
from dflash_trt.models.layers.linear import matrices
from dflash_trt.ops.gemm import launches
from dflash_trt.ops.registry import OPERATIONS
from dflash_trt.quant.kinds import KINDS
from tests.support.pairs import ROOT
from tests.support.stand_ins.card import SHARED_MEMORY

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
    assert {kernel["operation"] for kernel in compiled(sm)} == {each.name for each in OPERATIONS} - {"all_reduce"}
    assert [kernel for kernel in compiled(sm) if kernel["spilled"]] == []
    for kernel in compiled(sm):  # TensorRT launches a stored kernel plainly, which allows less
        assert kernel["shared"] <= (48 if kernel["as_plugin"] else 99) << 10, kernel


@pytest.mark.parametrize("sm", [86, 89, 90])
@pytest.mark.exhaustive(but=["89"])
def test_attention_through_pages_computes_each_score_once_while_it_loads_the_next_keys(compiled, sm):
    launched = [kernel for kernel in compiled(sm) if kernel["kernel"] == "attend_kernel" and not kernel["as_plugin"]]
    paged = [kernel for kernel in launched if kernel["constants"]["PAGE"] and kernel["constants"]["SIZE"] <= 256]
    assert len({(kernel["constants"]["SIZE"], kernel["constants"]["STAGES"] > 0) for kernel in paged}) == 4
    for kernel in paged:
        loop, constants = kernel["loop"], kernel["constants"]
        assert loop["wide_copies"] and min(loop["left_in_flight"]) >= 2 and not loop["byte_loads"], kernel
        # Two products, in instructions of 16 x 8 x 16 that are shared among the warps.
        needed = 2 * constants["TILE"] * constants["KEYS"] * constants["SIZE"] / 2048 / (kernel["threads"] / 32)
        assert loop["tensor_instructions"] <= needed, kernel
        assert constants["SIZE"] < 256 or needed / constants["KEYS"] == 1


def test_one_slot_of_qwen3_8b_fills_an_h100(compiled):
    first = next(kernel for kernel in compiled(89) if kernel["kernel"] == "attend_kernel")  # grids are an H100's
    assert math.prod(first["grid"]) >= 132 * 0.9


@pytest.mark.parametrize("sm", [86, 89])
@pytest.mark.parametrize(("kind", "most"), [("int4", 4), ("fp4", 6.5)])
@pytest.mark.exhaustive(but=["int4-4-89", "fp4-6.5-89"])
def test_instructions_for_each_weight_in_a_round(compiled, sm, kind, most):
    wanted = {"KIND": kind, "ROWS": 16, "HAS_ZEROS": False}
    (kernel,) = [k for k in compiled(sm) if k["kernel"] == "gemm_kernel" and wanted.items() <= k["constants"].items()]
    weights_a_thread = kernel["constants"]["COLUMNS"] * kernel["constants"]["STEP"] / kernel["threads"]
    assert 1 < kernel["loop"]["instructions"] / weights_a_thread <= most


def products_of_a_round(compiled, sm):
    kernels = [kernel for kernel in compiled(sm) if kernel["operation"] in ("gemm", "experts") and "loop" in kernel]
    return [kernel for kernel in kernels if kernel["constants"]["KIND"] != "plain" and not kernel["as_plugin"]]


@pytest.mark.parametrize("sm", [89, 90])
@pytest.mark.exhaustive(but=["89"])
def test_a_rounds_products_load_16_bytes_at_a_time(compiled, sm):
    assert len(kernels := products_of_a_round(compiled, sm)) == 7
    assert [kernel for kernel in kernels if kernel["loop"]["byte_loads"] or not kernel["loop"]["wide_copies"]] == []


@pytest.mark.parametrize(("sm", "multiprocessors"), [(86, 82), (89, 128), (90, 132)], ids=["3090", "4090", "H100"])
@pytest.mark.exhaustive(but=["4090"])
def test_no_large_product_of_the_27b_leaves_a_wave_nearly_empty(compiled, monkeypatch, sm, multiprocessors):
    room, meta = SHARED_MEMORY.get(sm, 100 << 10), torch.device("meta")
    monkeypatch.setattr(launches, "multiprocessors", lambda device: multiprocessors)
    monkeypatch.setattr(launches, "shared_memory", lambda device: room)
    target = manifest_of(QWEN_27B).module("target")
    shapes = {matrix.weight.shape for matrix in matrices(target).values() if matrix.weight.numel() > 5_000_000}
    kernels = [kernel for kernel in products_of_a_round(compiled, sm) if kernel["kernel"] == "gemm_kernel"]
    assert len(shapes) >= 5 and len(kernels) == 5
    for kernel, (outputs, inputs) in product(kernels, shapes):
        constants, registers = kernel["constants"], -(-kernel["registers"] // 8) * 8 * kernel["threads"]
        at_once = multiprocessors * min(room // (kernel["shared"] + 1024), 65536 // registers)
        groups, bits = max(1, inputs * constants["GROUPS"] // constants["INPUTS"]), KINDS[constants["KIND"]].bits
        tile, splits = launches.split_tiles(16, inputs, (outputs, groups), bits, 2, meta)
        blocks = outputs // tile.columns * splits
        waves = blocks / at_once
        assert blocks >= 1.5 * multiprocessors and (waves <= 1 or waves / math.ceil(waves) > 0.7), (kernel, outputs)
