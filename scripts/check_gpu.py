"""`make test-gpu`: the tests that are marked `gpu`, and then `doctor --full`, on a real card and with no network.

    python -m scripts.check_gpu FOLDER

Each part has its own process, so that an illegal access spoils no other. FOLDER gets each part's log as it runs,
`summary.json` after each part, and the report of `doctor`.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
LONGEST_PART_S = 1200  # of the tests. `doctor` has many parts of its own, and limits each
ON_DEVICE, REFERENCE = "tests/backends/test_on_device.py", "tests/backends/test_reference.py"
# The most telling come first. Each has its files, and an expression that chooses among their tests.
TESTS = {
    "operations in bfloat16": ("tests/ops/test_bfloat16.py", ""),
    "captured rounds": (ON_DEVICE, "torch_verifies"),
    "overlapped rounds": (ON_DEVICE, "overlapped"),
    "pool and host tier": (ON_DEVICE, "host"),
    "server": (ON_DEVICE, "server"),
    "kernels": ("tests/ops", "not test_bfloat16"),
    "recorded rounds on torch": (REFERENCE, "torch"),
    "training": (ON_DEVICE, "training"),
    "two GPUs": (ON_DEVICE, "two_gpus"),
    "TensorRT": (f"{ON_DEVICE} {REFERENCE}", "tensorrt"),
}


def commands(folder: Path) -> dict[str, list[str]]:
    tests = {
        name: ["pytest", "-m", "gpu", "-rs", "-k", chosen, *files.split()] for name, (files, chosen) in TESTS.items()
    }
    return tests | {"doctor": ["dflash_trt", "doctor", "--full", "--output", str(folder / "doctor.json")]}


def faults_in(report: Mapping[str, Any]) -> Iterator[str]:
    """Say which parts of `doctor --full` have failed, and where a kernel of ours is wrong or has lost to torch."""
    for section in ("kernels", "backends", "timings"):
        for name, part in report.get(section, {section: {"failure": "It is missing."}}).items():
            if "failure" in part and "which does not fit" not in part["failure"]:
                yield f"{name}: {part['failure']}"
            if part.get("stages_without_graphs"):
                yield f"{name}: no CUDA graph for {', '.join(part['stages_without_graphs'])}"
            for problem, choice in ({name: part} if "candidate" in part else part.get("kernels", {})).items():
                if choice["candidate"] == "torch" or "triton" in choice["failed"]:
                    yield f"{problem} runs on {choice['candidate']}: {choice['reason']}"


def run_parts(parts: Mapping[str, list[str]], folder: Path) -> list[str]:
    """Run each part's module, and give all the faults."""
    folder.mkdir(parents=True, exist_ok=True)
    (report := folder / "doctor.json").unlink(missing_ok=True)
    summary, environment = {}, os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    for name, command in parts.items():
        started, path = time.monotonic(), folder / f"{name.replace(' ', '-')}.log"
        with path.open("w") as log:
            limit = [] if name == "doctor" else ["timeout", "--kill-after=10", str(LONGEST_PART_S)]
            limited = [*limit, sys.executable, "-m", *command]
            status = subprocess.call(limited, cwd=ROOT, env=environment, stdout=log, stderr=log)
        faults = [f"{name} ended with the status {status}; see {path}"] if status else []
        faults += faults_in(json.loads(report.read_text())) if name == "doctor" and report.exists() else []
        last_line = path.read_text().strip().rpartition("\n")[2].strip("= ")
        summary[name] = {"seconds": round(time.monotonic() - started), "last_line": last_line, "faults": faults}
        (folder / "summary.json").write_text(json.dumps(summary, indent=2))
        print(f"{name}: {'FAILED' if faults else 'ok'} ({last_line:.100})", flush=True)
    return [fault for part in summary.values() for fault in part["faults"]]


if __name__ == "__main__":
    if subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit(f"The torch of {sys.executable} sees no GPU. Give make another, as in `make test-gpu PYTHON=...`.")
    results = Path(sys.argv[1]).resolve()
    sys.exit("\n".join(run_parts(commands(results), results)) or 0)
