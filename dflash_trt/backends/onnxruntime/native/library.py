"""Compiling our kernels for this very processor, once, and the settings that their nodes point to."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dflash_trt.base.digests import is_intact, write_digest
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder, fingerprint
from dflash_trt.base.machine import processor_name
from dflash_trt.base.progress import log
from dflash_trt.base.staging import staged_file

DOMAIN = "dflash.native"
ATTENTION_INPUTS = (
    *("key_cache", "value_cache", "key", "value", "cos", "sin", "first_row", "key_norm"),
    *("query", "query_cos", "query_sin", "mask", "query_norm", "sinks"),
)
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC")
_FOR_THIS_PROCESSOR = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"


class Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scales")),
        *((name, ctypes.c_int64) for name in ("storage", "experts", "outputs", "inputs", "threads")),
    )


class AttentionSettings(ctypes.Structure):
    _fields_ = (("epsilon", ctypes.c_float), ("scale", ctypes.c_float))


@dataclass(frozen=True)
class Library:
    path: Path
    panel_outputs: int  # whose weights lie together


@cache
def native_library(target: str = _FOR_THIS_PROCESSOR) -> Library | None:
    """Give our kernels' library, compiling it if need be, or None if that fails, which only costs speed and memory."""
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    path = cache_folder() / "kernels" / f"{fingerprint(sources, _FLAGS, target, _processor_features())}.so"
    try:
        if not is_intact(path):
            _compile(path, target)
            write_digest(path)
        return Library(path, ctypes.CDLL(str(path)).panel_outputs())
    except (OSError, DFlashError) as error:
        log.warning("Our kernels for the CPU are not used, so expect about half the speed. %.300s", error)
        return None


def _compile(path: Path, target: str) -> None:
    compiler = os.environ.get("CC") or next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if not compiler or os.name != "posix":
        raise DFlashError("They need Linux or macOS, and a C compiler (on Ubuntu: apt install gcc).")
    with staged_file(path) as temporary:
        command = [*shlex.split(compiler), *_FLAGS, target, str(_SOURCES / "operators.c"), "-lm", "-o", str(temporary)]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise DFlashError(f"{compiler} has failed: {done.stderr.strip()}")


def _processor_features() -> list[str]:
    """Give the processor's name and features. Different ones may share a cache, and virtual ones even a name."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return [processor_name(), next((line for line in lines if line.startswith(("flags", "Features"))), "")]
    return [processor_name()]
