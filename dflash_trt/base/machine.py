"""What this machine has: its processor, its GPU and their memory."""

import gc
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import torch

from dflash_trt.base.errors import SettingError
from dflash_trt.base.versions import VERSION, package_version

_GPU_PACKAGES = (
    "torch",
    "triton",
    "tensorrt",
    "tensorrt_rtx",
    "tensorrt_llm",
    "polygraphy",
    "fla-core",
    "humming-kernels",
)
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    sm: int


def find_gpu() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return Gpu(torch.device("cuda", torch.cuda.current_device()), major * 10 + minor)


def devices_for(ranks: int, first: torch.device) -> list[torch.device]:
    """One for each rank. On a CPU they share it."""
    if first.type != "cuda":
        return [first] * ranks
    if ranks > (count := torch.cuda.device_count()):
        raise SettingError(
            f"--tensor-parallel-size is {ranks}, and torch sees {count} GPUs. Check CUDA_VISIBLE_DEVICES."
        )
    return [torch.device("cuda", (first.index + rank) % count) for rank in range(ranks)]


def gpu_links() -> str:
    """How the GPUs are connected, as NVIDIA's driver says, and which of them can read each other's memory."""
    pairs = list(combinations(range(torch.cuda.device_count()), 2))
    lines = [
        f"GPU {a} and GPU {b}: " + ("direct access" if torch.cuda.can_device_access_peer(a, b) else "through the host")
        for a, b in pairs
    ]
    if pairs and shutil.which("nvidia-smi"):
        topology = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, check=False).stdout
        lines.append(re.sub(r"\x1b\[\d*m", "", topology).expandtabs().strip())
    return "\n".join(lines)


def default_threads() -> int:
    """Physical cores as torch counts them, within those this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), allowed)


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def shares_host_memory(device: torch.device) -> bool:
    """As a Jetson's GPU does."""
    return device.type == "cpu" or bool(torch.cuda.get_device_properties(device).is_integrated)


def device_memory(device: torch.device) -> int:
    if shares_host_memory(device):  # where CUDA would count the file cache as taken
        return host_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def host_memory() -> int:
    """Without swap, in which a model or a build would only thrash."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(path.read_text()))
    return int(min(limits))


def release_memory() -> None:
    """Give back what a backend held once it has been dropped, since TensorRT allocates outside torch."""
    gc.collect()
    torch.cuda.empty_cache()


def gpu_identity(device: torch.device) -> object:
    """Everything that decides whether GPU code works on it, and how fast."""
    card = torch.cuda.get_device_name(device) if device.type != "cpu" else device.type
    return card, VERSION, has_c_compiler(), [package_version(name) for name in _GPU_PACKAGES]


def has_c_compiler() -> bool:
    """Triton compiles a launcher for its kernels, against Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").is_file()


def device_bytes(address: int, size: int) -> torch.Tensor:
    """Memory that the GPU can reach as a tensor on it, with no copy and no synchronisation."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
