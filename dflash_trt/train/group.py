"""This process's place among those that torchrun started. Alone, it is a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from dflash_trt.base.device import find_gpu, is_gpu, set_device


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()

    def average(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor with its mean over the processes."""
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(tensor)
            tensor /= self.size

    def mean(self, value: float) -> float:
        if self.size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return float(total) / self.size


@contextmanager
def joined_group() -> Iterator[Group]:
    size, device = int(os.environ.get("WORLD_SIZE", "1")), torch.device("cpu")
    if find_gpu():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        set_device(device)
    if size == 1:
        yield Group(0, 1, device)
        return
    # Processes can finish answering hours apart.
    dist.init_process_group("nccl" if is_gpu(device) else "gloo", timeout=timedelta(hours=12))
    try:
        yield Group(dist.get_rank(), size, device)
    finally:
        dist.destroy_process_group()
