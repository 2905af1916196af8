"""Every call to CUDA: finding GPUs, their memory, streams, graphs and timing."""

import gc
import re
import shutil
import subprocess
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from statistics import median
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from dflash_trt.base.errors import DFlashError, SettingError
from dflash_trt.base.machine import has_c_compiler, host_memory
from dflash_trt.base.progress import log
from dflash_trt.base.versions import KERNEL_PACKAGES, VERSION, package_version

CPU = torch.device("cpu")
TIMED_RUNS = 7
STAYS_ON_THE_HOST_BYTES = 10**9  # of a table, of which a round reads only a few rows
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
CudaGraph: TypeAlias = torch.cuda.CUDAGraph
Stream: TypeAlias = torch.cuda.Stream
Event: TypeAlias = torch.cuda.Event


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    sm: int


def is_gpu(device: torch.device) -> bool:
    """Whether work there is launched and not waited for. The meta device counts, so it takes a GPU's paths."""
    return device.type != "cpu"


def find_gpu() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return Gpu(torch.device("cuda", torch.cuda.current_device()), major * 10 + minor)


def default_dtype(gpu: Gpu | None) -> str:
    return "float32" if not gpu else "bfloat16" if gpu.sm >= 80 else "float16"


def gpu_count() -> int:
    return torch.cuda.device_count()


def devices_for(ranks: int, first: torch.device) -> list[torch.device]:
    """Give a device for each rank. On a CPU they share it."""
    if ranks == 1 or not is_gpu(first):
        return [first] * ranks
    if ranks > (count := gpu_count()):
        raise SettingError(
            f"--tensor-parallel-size is {ranks}, and torch sees {count} GPUs. Check CUDA_VISIBLE_DEVICES."
        )
    return [torch.device(first.type, ((first.index or 0) + rank) % count) for rank in range(ranks)]


def set_device(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.set_device(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"


def device_identity(device: torch.device) -> object:
    """Give everything that decides whether kernels and engines work on the device, and how fast."""
    return device_name(device), VERSION, has_c_compiler(), [package_version(name) for name in KERNEL_PACKAGES]


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if is_gpu(device) else 4


def shared_memory(device: torch.device) -> int:
    """Give the bytes of shared memory that each multiprocessor has."""
    return int(torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor) if is_gpu(device) else 1 << 16


def gpu_links() -> str:
    """Describe how the GPUs are connected, and which of them can read each other's memory."""
    pairs = list(combinations(range(gpu_count()), 2))
    lines = [
        f"GPU {a} and GPU {b}: " + ("direct access" if torch.cuda.can_device_access_peer(a, b) else "through the host")
        for a, b in pairs
    ]
    if pairs and shutil.which("nvidia-smi"):
        topology = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, check=False).stdout
        lines.append(re.sub(r"\x1b\[\d*m", "", topology).expandtabs().strip())
    return "\n".join(lines)


def shares_host_memory(device: torch.device) -> bool:
    """Whether the device has no memory of its own, like a CPU or a Jetson's GPU."""
    return not is_gpu(device) or bool(torch.cuda.get_device_properties(device).is_integrated)


def device_memory(device: torch.device) -> int:
    """Give the bytes that a model may take there."""
    if shares_host_memory(device):  # where CUDA would count the file cache as taken
        return host_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def release_memory() -> None:
    """Give back what a backend held once it has been dropped, since TensorRT allocates outside torch."""
    gc.collect()
    torch.cuda.empty_cache()


def device_bytes(address: int, size: int) -> torch.Tensor:
    """View memory that the GPU can reach as a tensor on it, with no copy and no synchronisation."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def within_reach(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Put a table on the device, or if it is large, in pinned host memory that the device reads as its own."""
    if table.nbytes < STAYS_ON_THE_HOST_BYTES or shares_host_memory(device):
        return table.to(device)
    try:
        pinned = _pinned(table)
    except RuntimeError as error:  # some systems, such as WSL, pin only so much
        log.warning("A table takes %.1f GB of the GPU, since it cannot be pinned: %s", table.nbytes / 1e9, error)
        return table.to(device)
    view = device_bytes(pinned.data_ptr(), pinned.nbytes).view(table.dtype).view(table.shape)
    view.owner = pinned  # type: ignore[attr-defined]
    return view


def _pinned(table: torch.Tensor) -> torch.Tensor:
    """Pin exactly the table's bytes. torch's own allocator would round 19 GB up to 34."""
    is_in_memory = table.untyped_storage().resizable() and table.is_contiguous()  # and not in a mapped file
    pinned, runtime = table if is_in_memory else table.clone(), torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(pinned.data_ptr(), pinned.nbytes, _PORTABLE_AND_MAPPED)):
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")  # the next launch reports the error once more, which clears it
        raise RuntimeError(f"CUDA error {status}")
    weakref.finalize(pinned, runtime.cudaHostUnregister, pinned.data_ptr()).atexit = False
    return pinned


def upload(values: list[Any], device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Put numbers into a tensor on the device, without waiting for the work that is queued there."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def upload_into(tensor: torch.Tensor, values: list[Any]) -> torch.Tensor:
    """Do the same for a tensor that is there already."""
    return tensor.copy_(torch.tensor(values, dtype=tensor.dtype, pin_memory=tensor.is_cuda), non_blocking=True)


def new_stream(device: torch.device) -> Stream | None:
    return torch.cuda.Stream(device) if is_gpu(device) else None


def current_stream(device: torch.device | None = None) -> Stream:
    return torch.cuda.current_stream(device)


def on_stream(stream: Stream | None) -> AbstractContextManager[Any]:
    return torch.cuda.stream(stream)


def on_stream_at(handle: int) -> AbstractContextManager[Any]:
    """Launch on another library's stream."""
    return on_stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream())


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize()


def push_nvtx_range(name: str) -> None:
    torch.cuda.nvtx.range_push(name)


def pop_nvtx_range() -> None:
    torch.cuda.nvtx.range_pop()


def new_graph_pool() -> Any:
    return torch.cuda.graph_pool_handle()


class CaptureError(RuntimeError):
    """Recording a CUDA graph has failed, which may have left torch's allocator in capture mode."""

    has_occurred = False  # in this process, for a lasting reason

    def __init__(self, message: str, graph: CudaGraph) -> None:
        super().__init__(message)
        self.graph = graph  # which cannot be replayed

    @property
    def may_pass(self) -> bool:
        return bool(re.search("out of memory|ALLOC_FAILED", str(self)))


def capture(work: Callable[[], object], stream: Stream | None = None, pool: Any = None) -> CudaGraph:
    """Record work as a CUDA graph, which launches nothing."""
    graph, recording = torch.cuda.CUDAGraph(), {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
    try:
        # If ending a capture fails, torch leaves its stream current. The outer block puts ours back.
        with on_stream(current_stream()), torch.cuda.graph(graph, **recording):
            work()
    except RuntimeError as error:
        failure = CaptureError(f"{error.__context__ or ''} {error}".strip(), graph)  # the work's own error comes first
        CaptureError.has_occurred |= not failure.may_pass
        raise failure from error
    return graph


def has_faulted() -> bool:
    """Whether a kernel has made an illegal access, after which all of this process's work on the GPU fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def require_working(culprit: object) -> None:
    if has_faulted():
        raise DFlashError(f"The GPU has faulted in {culprit}. That is remembered, so start again to go on without it.")


def graph_seconds(work: Callable[[], object]) -> float:
    """Time work as a CUDA graph, where the time of Python's launches does not count."""
    work()  # which compiles, and allocates what a capture may not
    graph, events = capture(work), [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_RUNS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def wall_seconds(
    work: Callable[[], object], device: torch.device, repeats: int = TIMED_RUNS, warm_ups: int = 1
) -> float:
    """Time work on the host's clock, and give the fastest of some runs that follow those to warm up."""
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[warm_ups:])


@cache
def peak_bandwidth(device: torch.device) -> float:
    """Measure the bytes a second that a plain copy moves."""
    source, copy = torch.empty(2, 256 << 20 if is_gpu(device) else 32 << 20, dtype=torch.uint8, device=device)
    return 2 * source.nbytes / wall_seconds(lambda: copy.copy_(source), device)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the operations a second of a large GEMM."""
    side = 8192 if is_gpu(device) else 1024
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    return 2 * side**3 / wall_seconds(lambda: matrix @ matrix, device, repeats=4)
