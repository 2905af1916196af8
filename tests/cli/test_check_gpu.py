"""The script behind `make test-gpu`."""

import json
import subprocess
import sys

import pytest

from scripts.check_gpu import commands, faults_in, run_parts
from tests.support.pairs import ROOT

GOOD = {"candidate": "triton", "reason": "", "failed": []}


def report(kernel=GOOD, backend=None, **timing):
    return {"kernels": {"a GEMM": kernel}, "backends": {"torch": backend or {}}, "timings": {"a model": timing}}


@pytest.mark.parametrize(
    ("found", "faults"),
    [
        (report(kernels={"a norm": GOOD}), 0),
        (report(GOOD | {"candidate": "humming-kernels", "failed": ["fla-core"]}), 0),
        (report(failure="It needs 30 GB, which does not fit."), 0),
        (report(GOOD | {"candidate": "torch"}), 1),
        (report(GOOD | {"candidate": "humming-kernels", "failed": ["triton"]}), 1),
        (report(kernels={"a norm": GOOD | {"candidate": "torch"}}), 1),
        (report({"failure": "Its process crashed."}, {"failure": "It hung."}, stages_without_graphs=["target"]), 3),
        ({}, 3),
    ],
)
def test_a_wrong_kernel_and_one_that_loses_to_torch_are_faults(found, faults):
    assert len(list(faults_in(found))) == faults


def test_a_part_that_crashes_is_a_fault_and_the_next_still_runs(tmp_path):
    faults = run_parts({"a crash": ["timeit", "import os; os.abort()"], "the next": ["platform"]}, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert len(faults) == 1 and faults == summary["a crash"]["faults"] and "Linux" in summary["the next"]["last_line"]


@pytest.mark.exhaustive
def test_every_test_for_a_gpu_is_in_a_part(tmp_path):
    """One process collects them all, since each would take seconds to import torch."""
    selections = [
        ["-m", "gpu", "tests/ops", "tests/backends"],
        *(c[1:] for c in commands(tmp_path).values() if c[0] == "pytest"),
    ]
    code = f"import pytest\nfor own in {selections}: pytest.main(['--collect-only', '-q', *own]); print('#')"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout
    marked, *parts = [{line for line in own.splitlines() if "::" in line} for own in printed.split("#\n")[:-1]]
    assert all(parts) and {test for test in marked if "[onnxruntime-" not in test} == set().union(*parts)
    assert not [
        path
        for path in ROOT.glob("tests/*/test_*.py")
        if path.parent.name not in ("ops", "backends") and "mark" + ".gpu" in path.read_text()
    ]
