"""All that a start needs to know about this machine, looked up once."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch

from dflash_trt.backends.trtllm.library import trtllm_obstacle
from dflash_trt.base.device import CPU, Gpu, device_memory, find_gpu, shares_host_memory
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import host_memory
from dflash_trt.base.progress import log
from dflash_trt.engines.library import TensorRt, installed_flavours
from dflash_trt.startup.args import ENGINE_BACKENDS

_NO_GPU = "torch sees no NVIDIA GPU: check the driver and that torch is a CUDA build, or use --backend onnxruntime"
_NO_TENSORRT = 'TensorRT is not installed: in the checkout, run `pip install ".[tensorrt]"` or `".[rtx]"`'
_NO_ONNXRUNTIME = "ONNX Runtime is not installed: with Python 3.11 or later, run `pip install onnxruntime`"


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None
    memory: int  # that a model may take on the GPU, or on the host if there is none
    host_memory: int
    shares_host_memory: bool = False
    tensorrts: tuple[TensorRt, ...] = ()  # full TensorRT first
    has_triton: bool = True
    missing: Mapping[str, str | None] = field(default_factory=dict)  # by backend, why its library cannot be used

    @classmethod
    def here(cls, backend: str = "auto") -> "Machine":
        """Look up this machine, but only what that backend could use, since importing TensorRT takes time."""
        gpu = None if backend == "onnxruntime" else find_gpu()
        if not gpu and backend == "auto" and shutil.which("nvidia-smi"):
            log.warning("There is an NVIDIA driver, but torch sees no GPU. See `dflash-trt doctor`.")
        missing = {
            "tensorrt": None if installed_flavours() else _NO_TENSORRT,
            "trtllm": trtllm_obstacle(),
            "onnxruntime": None if find_spec("onnxruntime") else _NO_ONNXRUNTIME,
        }
        try:
            tensorrts = tuple(map(TensorRt.installed, installed_flavours() if gpu and backend != "torch" else ()))
        except DFlashError as error:
            tensorrts, missing = (), missing | dict.fromkeys(ENGINE_BACKENDS, str(error).removesuffix("."))
        device = gpu.device if gpu else CPU
        memories = device_memory(device), host_memory(), shares_host_memory(device)
        return cls(gpu, *memories, tensorrts, find_spec("triton") is not None, missing)

    @property
    def device(self) -> torch.device:
        return self.gpu.device if self.gpu else CPU

    def obstacles(self, backend: str) -> list[str]:
        """Say what keeps a backend from running here, each with its remedy."""
        found = [_NO_GPU if backend in ENGINE_BACKENDS and not self.gpu else None, self.missing.get(backend)]
        return list(filter(None, found))
