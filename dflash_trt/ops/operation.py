"""The record of an operation, which export, the plugin, the torch backend, `doctor` and the tests all read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dflash_trt.ops.launch import Kernel

TORCH, TRITON = "torch", "triton"
Work = Callable[[str], list[Tensor]]  # the same work, done by the candidate that is named


class Trial(ABC):
    """An operation at one model's sizes. Each subclass is a frozen dataclass, so equal layers share a trial."""

    @abstractmethod
    def __str__(self) -> str:
        """Its name in a report."""

    @abstractmethod
    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Work]:
        """Work on random inputs. A candidate must agree with torch in all of it, and the first is timed."""


@dataclass(frozen=True)
class Operation:
    name: str  # which is also its folder's
    examples: tuple[Trial, ...]  # at the sizes of real models, for `doctor` and for compiling without a GPU
    in_a_round: Callable[[int], Trial] | None = None  # its trial for a vocabulary, if the round itself uses it
    kernels: tuple[Kernel[Any], ...] = ()  # those that can be plugins. With any, its folder has a `graph.py`


class Operating(nn.Module):
    """A layer that uses an operation. The torch backend holds its trial, and tells it which candidate has won."""

    candidate = TORCH

    @property
    def trial(self) -> Trial | None:
        return None


class Random:
    """Seeded inputs for a trial, made on its device."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
        self._where: dict[str, Any] = {"generator": generator, "device": device}

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, **self._where)

    def uniform(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, dtype=dtype, **self._where)

    def below(self, limit: int, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.randint(limit, shape, dtype=dtype, **self._where)
