"""The record of an operation, which export, the plugin, the torch backend, `doctor` and the tests all read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dflash_trt.base.device import CPU, is_gpu
from dflash_trt.ops.launch import Kernel

TORCH, TRITON = "torch", "triton"
Work = Callable[[str], list[Tensor]]  # the same work, done by the candidate that is named


# Candidates and routes are compared on an agent's turn: a tool's result is read, and an answer is written.
TURN_PROMPT_ROWS, TURN_ROUNDS, ROUND_ROWS = 2048, 60, 16


def prompt_rows(device: torch.device) -> int:
    """Give the rows of a prompt in a tuning problem. On a CPU, kernels only run in Triton's interpreter."""
    return TURN_PROMPT_ROWS if is_gpu(device) else 100


@dataclass(frozen=True)
class Case:
    work: Work
    times_a_turn: float
    bytes_read: int = 0  # that no candidate can do without, if that is what limits its speed

    @classmethod
    def of_a_round(cls, work: Work, bytes_read: int = 0, repeats: int = 1) -> "Case":
        """Make a case whose work is that of `repeats` rounds."""
        return cls(work, TURN_ROUNDS / repeats, bytes_read)

    @classmethod
    def of_a_prompt(cls, work: Work, rows: int) -> "Case":
        return cls(work, TURN_PROMPT_ROWS / rows)


@dataclass(frozen=True)
class RoundSizes:
    """What the operations of the round itself depend on."""

    vocab_size: int
    recurrent: Any  # the spec of the delta rule, or None


class Problem(ABC):
    """An operation at one model's sizes. Each subclass is a frozen dataclass, so equal layers share one."""

    # For work on a CPU: the only candidates, each with a factor that its time counts by.
    on_the_host: ClassVar[tuple[tuple[str, float], ...]] = ()

    @abstractmethod
    def __str__(self) -> str:
        """Give the problem's name in a report."""

    def libraries(self, dtype: torch.dtype, quantize_activations: bool) -> Mapping[str, str]:
        """Give the candidates beside torch and Triton, and the module that each needs. Some may round activations."""
        return {}

    def rounding_error(self, candidate: str) -> float:
        """Give the relative error that a candidate may have because it rounds the activations."""
        return 0

    def variant(self, rows: int, dtype: torch.dtype, device: torch.device) -> object:
        """Give the constants that our kernel takes for that many rows. Each variant is compiled on its own."""
        return None

    @abstractmethod
    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give work on random inputs. A candidate must agree with torch in all of it."""


@dataclass(frozen=True)
class Operation:
    name: str  # which is also its folder's
    examples: tuple[Problem, ...]  # at the sizes of real models, for `doctor` and for compiling without a GPU
    in_a_round: Callable[[RoundSizes], Problem | None] | None = None  # its problem, if the round itself uses it
    kernels: tuple[Kernel[Any], ...] = ()  # those that can be plugins
    has_nodes: bool = False  # of its own in ONNX, which the `graph.py` of its folder lists


class TunedLayer(nn.Module):
    """A layer that uses an operation. The torch backend tunes its problem, and tells it which candidate has won."""

    candidate = TORCH

    @property
    def problem(self) -> Problem | None:
        return None


class Random:
    """Seeded inputs for a tuning problem, made on its device."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(CPU if device.type == "meta" else device).manual_seed(0)  # meta has none
        self._where: dict[str, Any] = {"generator": generator, "device": device}

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, **self._where)

    def uniform(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, dtype=dtype, **self._where)

    def below(self, limit: int, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.randint(limit, shape, dtype=dtype, **self._where)
