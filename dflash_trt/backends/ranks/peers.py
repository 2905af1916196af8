"""What all ranks do together, through NCCL, or gloo on a CPU."""

import ctypes
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# One rank may wait this long for another to load or to compile. A rank that hangs is noticed in another way.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Peers:
    """Its group is its own, so a program may use torch.distributed as well, or load two models."""

    rank: int
    group: Any

    @classmethod
    def meet(cls, folder: Path, rank: int, ranks: int, device: torch.device) -> "Peers":
        """They find each other through a file, and listen only on loopback."""
        store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
        if device.type == "cpu":
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], PATIENCE
            group: Any = dist.ProcessGroupGloo(store, rank, ranks, options)
        else:
            os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            group = dist.ProcessGroupNCCL(store, rank, ranks, options)
        peers = cls(rank, group)
        peers.add_up(torch.zeros(1, device=device)).item()  # which makes NCCL's communicator
        return peers

    def add_up(self, x: Tensor) -> Tensor:
        """In place. On a GPU, only the stream waits."""
        self.group.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> None:
        """From the first rank."""
        self.group.broadcast([x]).wait()

    def communicator(self) -> object:
        """NCCL's, as TensorRT takes it."""
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self.group._comm_ptr(), None, None)

    def abort(self) -> None:
        """Let go of whatever waits for a rank that has gone. gloo does so by itself."""
        if not isinstance(self.group, dist.ProcessGroupGloo):
            self.group.abort()
