"""What building and running a TensorRT-LLM target agree on."""

import os
import sys
from contextlib import redirect_stdout
from importlib import import_module, metadata
from typing import Any

import torch

from dflash_trt.base.errors import DFlashError

RELEASE = "1.2.1"
TRTLLM_FOLDER = "trtllm"  # among the engines
TAPS_OUTPUT = "dflash_taps"


def trtllm_obstacle() -> str | None:
    """Say why TensorRT-LLM cannot be used, from its metadata, since importing it starts MPI and needs a GPU."""
    remedy = 'in an environment of its own, run `pip install ".[trtllm]"` in the checkout'
    try:
        version = metadata.version("tensorrt_llm")
    except metadata.PackageNotFoundError:
        return f"TensorRT-LLM is not installed: {remedy}"
    if version.partition("+")[0] != RELEASE:
        return (
            f"TensorRT-LLM is {version}, and {RELEASE} is needed, since it is the last stable release with "
            f"the engine backend and its engines' inputs differ between releases: {remedy}"
        )
    if torch.version.cuda and not torch.version.cuda.startswith("13."):
        return f"TensorRT-LLM needs torch for CUDA 13, and this one is for {torch.version.cuda}: see docs/deploying.md"
    return None


def import_trtllm(module: str = "") -> Any:
    if obstacle := trtllm_obstacle():
        raise DFlashError(f"{obstacle}.")
    os.environ.setdefault("TLLM_LOG_LEVEL", "WARNING")  # at its default level, it logs to standard output
    try:
        with redirect_stdout(sys.stderr):  # its banner would spoil `generate --json`
            return import_module(f"tensorrt_llm.{module}" if module else "tensorrt_llm")
    except (ImportError, OSError, RuntimeError) as error:  # the last is mpi4py's, without an MPI library
        raise DFlashError(f"TensorRT-LLM does not load ({error}). Check its CUDA and MPI libraries.") from None
