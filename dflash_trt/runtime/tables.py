"""The tensors that a round looks things up in."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.machine import device_bytes, shares_host_memory
from dflash_trt.base.progress import log

STAYS_ON_THE_HOST_BYTES = 10**9  # of a table, of which a round reads only a few rows


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}
    except SafetensorError as error:
        raise DFlashError(f"{path} is damaged ({error}). Copy the bundle again, or export it anew.") from None


def within_reach(table: Tensor, device: torch.device) -> Tensor:
    """On the device, or if it is large, in pinned host memory that the device reads as its own."""
    if table.nbytes < STAYS_ON_THE_HOST_BYTES or shares_host_memory(device):
        return table.to(device)
    try:
        pinned = table.pin_memory()
        mapped = device_bytes(pinned.data_ptr(), pinned.nbytes).view(table.dtype).view(table.shape)
    except RuntimeError as error:  # some systems, such as WSL, pin only so much
        log.warning("The embedding takes %.1f GB of the GPU, since it cannot be pinned: %s", table.nbytes / 1e9, error)
        return table.to(device)
    mapped.owner = pinned  # type: ignore[attr-defined]
    return mapped
