"""Which backends can run here, and opening one."""

import os
import shutil
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from dflash_trt.backends.base import Backend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.engine_sets import find_engines, installed_flavours
from dflash_trt.bundle.limits import DEFAULT_SERVING_SLOTS, Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.bundle.memory import require_memory_to_run
from dflash_trt.bundle.trtllm import trtllm_obstacle


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    sm: int


def find_gpu() -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return Gpu(torch.device("cuda", torch.cuda.current_device()), major * 10 + minor)


def default_threads() -> int:
    """Physical cores as torch counts them, within those this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), allowed)


def obstacles(backend: str, manifest: Manifest | None = None) -> list[str]:
    """What keeps a backend from running on this machine, each with its remedy."""
    found = []
    if backend in ("tensorrt", "trtllm") and not find_gpu():
        found.append(
            "torch sees no NVIDIA GPU: check the driver and that torch is a CUDA build, or use --backend onnxruntime"
        )
    if backend == "tensorrt" and not installed_flavours():
        found.append('TensorRT is not installed: in the checkout, run `pip install ".[tensorrt]"` or `".[rtx]"`')
    if backend == "trtllm" and (obstacle := trtllm_obstacle()):
        found.append(obstacle)
    if backend == "onnxruntime" and not find_spec("onnxruntime"):
        found.append("ONNX Runtime is not installed: with Python 3.11 or later, run `pip install onnxruntime`")
    if backend == "onnxruntime" and manifest and manifest.dtype == "bfloat16":
        found.append(
            "ONNX Runtime has no bfloat16 kernels for the CPU: export with --dtype float32, or use --backend torch"
        )
    return found


def open_backend(
    bundle: Bundle,
    name: str,
    length: int | None,
    slots: int | None,
    default_slots: int | None,
    threads: int | None,
    cuda_graphs: bool,
) -> tuple[Backend, Limits]:
    """The backend, and the limits to run it with. With no number of slots at all, it has as many as serving takes."""
    manifest, gpu = bundle.manifest, find_gpu()
    wanted = default_slots if slots is None else slots
    limits = Limits.resolve(manifest.target, length, DEFAULT_SERVING_SLOTS if wanted is None else wanted)
    name = _best(bundle, gpu, length, slots) if name == "auto" else name
    if found := obstacles(name, manifest):
        raise DFlashError(f"The {name} backend cannot run: {'; '.join(found)}.")

    if gpu and name in ("tensorrt", "trtllm"):
        from dflash_trt.backends.tensor_rt import open_engines

        engines = find_engines(bundle, name, gpu.sm, length, slots)
        engines.require_intact()
        built = engines.record.limits
        limits = Limits(length or built.max_model_len, min(wanted or built.max_num_seqs, built.max_num_seqs))
        require_memory_to_run(manifest, replace(built, max_num_seqs=limits.max_num_seqs), gpu.device)
        return open_engines(manifest, engines, gpu.device, cuda_graphs), limits
    if name == "onnxruntime":
        from dflash_trt.backends.onnx_runtime import OnnxRuntimeBackend

        require_memory_to_run(manifest, limits, torch.device("cpu"))
        return OnnxRuntimeBackend(bundle, limits, threads or default_threads()), limits

    from dflash_trt.backends.pytorch import TorchBackend
    from dflash_trt.bundle.graphs import StoredWeights

    readers = {graph: StoredWeights(bundle, graph) for graph in manifest.graphs}
    device = gpu.device if gpu else torch.device("cpu")
    limits = limits.on_gpu(manifest.all_state) if gpu else limits
    require_memory_to_run(manifest, limits, device)
    return TorchBackend(manifest, readers, limits, device, threads or default_threads(), cuda_graphs), limits


def _best(bundle: Bundle, gpu: Gpu | None, length: int | None, slots: int | None) -> str:
    if not gpu:
        if shutil.which("nvidia-smi"):
            log.warning(
                "Running on the CPU: there is an NVIDIA driver, but torch sees no GPU. See `dflash-trt doctor`."
            )
        return "torch" if obstacles("onnxruntime", bundle.manifest) else "onnxruntime"
    reasons = []
    for name in ("tensorrt", "trtllm"):
        if not obstacles(name):
            try:
                find_engines(bundle, name, gpu.sm, length, slots)
                return name
            except DFlashError as error:
                reasons.append(error)
    log.warning(
        "Using torch. %s", reasons[0] if reasons else "With TensorRT installed, `dflash-trt build` makes engines."
    )
    return "torch"
