"""Nothing reaches for the network unasked, and files are written only where the manual says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespace import UNSHARE
from tests.support.pairs import ROOT

CALLS = "connect,sendto,sendmsg,sendmmsg,openat,?open,?creat,?mkdir,mkdirat"
WRITES = re.compile(r'^\d+ +(?:mkdir|creat|open(?=.*O_(?:CREAT|WRONLY|RDWR)))\w*\((?:\w+<(.*?)>, )?"(.*?)"', re.M)
IMPORTED_EARLIER = """
import sys, types
import huggingface_hub.constants, onnxruntime
calls, config = [], types.SimpleNamespace(HF_UPDATE_DOWNLOAD_COUNTS=True)
sys.modules["datasets.config"] = config
onnxruntime.disable_telemetry_events = lambda real=onnxruntime.disable_telemetry_events: calls.append(real())
import dflash_trt
assert calls and huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY and not config.HF_UPDATE_DOWNLOAD_COUNTS
"""


@pytest.fixture
def isolated(tmp_path):
    """Run a command as a new user would, with no network and none of this process's variables."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    for name in ("home", "tmp", "work"):
        (tmp_path / name).mkdir()
    variables = {"HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp", "PATH": os.environ["PATH"], "USER": "me"}
    variables |= {"PYTHONPATH": ROOT, "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}

    def run(*command):
        done = subprocess.run(
            [*UNSHARE, *command], cwd=tmp_path / "work", env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-6000:]

    return run


def places_in_the_manual(home):
    section = (ROOT / "docs/command-line.md").read_text().split("## Environment")[1].split("\n## ")[0]
    return [home / place for place in re.findall(r"`~/([^`]+)`", section)]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_commands_stay_on_loopback_and_write_where_the_manual_says(isolated, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    strace = ("strace", "--seccomp-bpf", "-fy", "-e", f"trace={CALLS}", "-o", tmp_path / "trace")
    isolated(*strace, sys.executable, "-m", "tests.support.every_command", ROOT / "docs/prompts.txt")
    trace, home, work = (tmp_path / "trace").read_text(), tmp_path / "home", tmp_path / "work"

    assert set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', trace)) - {"::1"} == {"127.0.0.1"}
    assert not re.findall(r".*(?:htons\(53\)|/etc/resolv\.conf).*", trace)  # a resolver may be on loopback

    written = {Path(os.path.normpath(work / folder / name)) for folder, name in WRITES.findall(trace)}
    listed = places_in_the_manual(home)
    places = [*listed, work, tmp_path / "tmp", Path("/dev"), Path("/proc")]
    others = {path for path in written if not any(map(path.is_relative_to, places))}
    assert home / ".cache/dflash-trt" in written and not others - {
        parent for place in listed for parent in place.parents
    }
    assert {path.name for path in work.iterdir()} == {"bundle", "report", "drafter", "drafter.cache"}
    assert {path.name for path in (tmp_path / "tmp").iterdir()} <= {"torchinductor_me"}


def test_libraries_that_were_imported_earlier_are_told_too(isolated):
    isolated(sys.executable, "-c", IMPORTED_EARLIER)
