"""What a layer remembers between steps. Each layer declares its kind, and a bundle's manifest lists them.

A step only adds rows beside what is remembered. The commit that follows it makes some of them final.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from dflash_trt.models.settings import HeadCount, HeadSize, Positions, StackSettings
from dflash_trt.validation import Record

Shape = tuple[int | str, ...]


class _KeysAndValues(Record):
    kv_heads: HeadCount
    head_size: HeadSize


class Cache(_KeysAndValues):
    """The keys and values of every position, in the row of that number."""

    kind: Literal["cache"] = "cache"

    @property
    def rows_symbol(self) -> str:
        """The name of the number of rows, which stays open until the limits are known."""
        return "C"

    def rows(self, cache_rows: int, step_rows: int) -> int:
        return cache_rows

    def first_row(self, position: Tensor) -> Tensor:
        """[B]: where a step's rows are written after position [B] tokens."""
        return position

    def offsets(self, position: Tensor, span: Tensor, step_rows: int) -> Tensor:
        """[B, W]: for each row that attention reads, the position that it holds less position [B].

        So the committed rows are negative, and the step's own rows count up from 0.
        """
        return span - position[:, None]


class Ring(_KeysAndValues):
    """The last `window` positions, with position p in row p mod window, and then room for one step.

    Until it is full, a ring is laid out like a cache. From then on every step is written into the room.
    """

    kind: Literal["ring"] = "ring"
    window: Positions

    @property
    def rows_symbol(self) -> str:
        return f"R{self.window}"

    def rows(self, cache_rows: int, step_rows: int) -> int:
        return min(cache_rows, -(-(self.window + step_rows) // 64) * 64)  # a multiple of 64, like a cache's

    def first_row(self, position: Tensor) -> Tensor:
        return position.clamp(max=self.window)

    def offsets(self, position: Tensor, span: Tensor, step_rows: int) -> Tensor:
        rows = span[: self.window + step_rows]
        in_step = rows - self.first_row(position)[:, None]
        age = (position[:, None] - 1 - rows).clamp(min=0).fmod(self.window) + 1
        return torch.where(in_step < 0, -age, in_step)


LayerState = Annotated[Cache | Ring, Field(discriminator="kind")]


def attention_state(settings: StackSettings, window: int | None) -> Cache | Ring:
    if window is None:
        return Cache(kv_heads=settings.kv_heads, head_size=settings.head_size)
    return Ring(kv_heads=settings.kv_heads, head_size=settings.head_size, window=window)


def tensor_shapes(state: LayerState) -> dict[str, Shape]:
    """A layer's tensors by name, for one slot."""
    shape = (state.kv_heads, state.rows_symbol, state.head_size)
    return {"key_cache": shape, "value_cache": shape}


class Stateful(nn.Module):
    """A module that takes its tensors, in the order of `tensor_shapes`, from the iterator that its model passes on."""

    state: LayerState


def stateful_modules(model: nn.Module) -> list[Stateful]:
    return [module for module in model.modules() if isinstance(module, Stateful)]


def declared_state(model: nn.Module) -> tuple[LayerState, ...]:
    return tuple(module.state for module in stateful_modules(model))
