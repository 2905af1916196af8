"""What all ranks do together, through NCCL, or gloo on a CPU."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_trt.backends.ranks.listeners import drop_new_connections, loopback_listeners
from dflash_trt.base.device import is_gpu

# One rank may wait this long for another to load or to compile. A rank that hangs is noticed in another way.
PATIENCE = timedelta(hours=1)


@dataclass
class TensorParallelGroup:
    """The ranks' process group. It is private, so a program may use torch.distributed as well, or load two models."""

    rank: int
    group: Any

    @classmethod
    def meet(cls, folder: Path, rank: int, ranks: int, device: torch.device) -> "TensorParallelGroup":
        """Join the other ranks, which find each other through a file and listen only on loopback."""
        store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
        if not is_gpu(device):
            group = _gloo_group(store, rank, ranks)
        else:
            os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
            os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # its monitor would answer anyone on port 28028
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            group = dist.ProcessGroupNCCL(store, rank, ranks, options)
        tp_group = cls(rank, group)
        tp_group.all_reduce(torch.zeros(1, device=device)).item()  # which makes NCCL's communicator
        return tp_group

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place. On a GPU, only the stream waits."""
        self.group.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> None:
        """Copy the first rank's tensor to all others."""
        self.group.broadcast([x]).wait()

    def communicator(self) -> object:
        """Give NCCL's communicator, as TensorRT takes it."""
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self.group._comm_ptr(), None, None)

    def abort(self) -> None:
        """Let go of whatever waits for a rank that has gone. gloo does so by itself."""
        if (group := self.group) is not None and not isinstance(group, dist.ProcessGroupGloo):
            group.abort()

    def close(self) -> None:
        """End the group and its threads. One of gloo's that outlived the interpreter would abort the process."""
        if self.group is not None:
            self.abort()
            self.group = None


def _gloo_group(store: Any, rank: int, ranks: int) -> Any:
    """Connect to every other rank, and then take no more connections."""
    options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    earlier = loopback_listeners()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    options._timeout = PATIENCE
    opened = loopback_listeners() - earlier
    group = dist.ProcessGroupGloo(store, rank, ranks, options)
    if len(opened) == 1:  # or another thread has opened one too, which must not be taken for gloo's
        with suppress(OSError):  # some sandboxes have no filters
            drop_new_connections(opened.pop())
    return group
