"""What a layer remembers between steps. Each layer declares its kind, and a bundle's manifest lists them.

A step only adds rows beside what is remembered. The commit that follows it makes some of them final.
"""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn

from dflash_trt.base.validation import Record
from dflash_trt.models.settings import HeadCount, HeadSize, Positions, Width
from dflash_trt.ops.attention.pages import row_words
from dflash_trt.ops.delta.spec import DeltaSpec

Shape = tuple[int | str, ...]


class _KeysAndValues(Record):
    kv_heads: HeadCount
    head_size: HeadSize

    @property
    @abstractmethod
    def rows_symbol(self) -> str:
        """The name of the number of rows, which stays open until the limits are known."""

    def tensors(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, Shape]]:
        """Describe a layer's tensors by name, in a model that computes in `dtype`. B is the number of slots."""
        shape = ("B", self.kv_heads, self.rows_symbol, self.head_size)
        return {"key_cache": (dtype, shape), "value_cache": (dtype, shape)}


class Cache(_KeysAndValues):
    """The keys and values of every position, in the row of that number."""

    kind: Literal["cache"] = "cache"

    @property
    def rows_symbol(self) -> str:
        return "C"

    def rows(self, cache_rows: int, step_rows: int) -> int:
        return cache_rows


class PagedCache(Cache):
    """A cache as our own attention keeps it: P pages of T rows for all slots, and a table of M pages for each.

    No manifest lists it. A backend puts it in a cache's place.
    """

    rounded: bool  # to int8

    def tensors(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, Shape]]:
        pool = torch.int32, ("P", self.kv_heads, "T", row_words(self.head_size, dtype, self.rounded))
        return {"key_cache": pool, "value_cache": pool, "pages": (torch.int32, ("B", "M"))}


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


class Recurrent(Record):
    """The SSM state (a matrix for each value head) and the conv state (the last inputs). Neither can be taken back.

    So a round only reads them. It gives an update for each row, and the commit applies those of the accepted rows.
    """

    kind: Literal["recurrent"] = "recurrent"
    key_heads: HeadCount
    key_size: HeadSize
    value_heads: HeadCount
    value_size: HeadSize
    tail_rows: int = Field(ge=1, le=16)

    @property
    def spec(self) -> DeltaSpec:
        return DeltaSpec(**self.model_dump(exclude={"kind"}))

    def tensors(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, Shape]]:
        return {
            "memory": (torch.float32, ("B", self.value_heads, self.key_size, self.value_size)),
            "tail": (torch.float32, ("B", self.tail_rows, self.spec.channels)),
        }


class History(Record):
    """The values of the last few positions, the oldest first. Before the text's start they are zeros.

    A step only reads them. It gives each row's values, and the commit keeps those of the accepted rows.
    """

    kind: Literal["history"] = "history"
    length: int = Field(ge=1, le=256)
    width: Width

    def tensors(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, Shape]]:
        return {"history": (dtype, ("B", self.length, self.width))}


class GroupKeys(Record):
    """A key for each whole group of `ratio` positions, by which sparse attention chooses.

    A step only reads them. It gives a key for each row, and the commit keeps those of accepted rows that end a group.
    """

    kind: Literal["groups"] = "groups"
    ratio: int = Field(ge=2, le=64)
    width: HeadSize
    chosen: int = Field(ge=1, le=1 << 16)  # groups, by each row

    @property
    def rows_symbol(self) -> str:
        return "G"

    def rows(self, cache_rows: int, step_rows: int) -> int:
        """Give enough rows to choose from, and at least one more, which takes the keys that are not kept."""
        return max(cache_rows // self.ratio, self.chosen) // 64 * 64 + 64

    def tensors(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, Shape]]:
        return {"groups": (dtype, ("B", self.rows_symbol, self.width))}


LayerState = Annotated[Cache | Ring | Recurrent | History | GroupKeys, Field(discriminator="kind")]


def sized_by_limits(states: Iterable[LayerState]) -> list[Cache | Ring | GroupKeys]:
    return [state for state in states if isinstance(state, Cache | Ring | GroupKeys)]


def noted_width(states: Iterable[LayerState]) -> int:
    """Count the values that a step gives for each row, over all histories and groups' keys."""
    return sum(state.width for state in states if isinstance(state, History | GroupKeys))


def update_width(states: Iterable[LayerState]) -> int:
    """Count the values that a step gives for each row, over all recurrent layers."""
    return sum(sum(state.spec.update_parts) for state in states if isinstance(state, Recurrent))


class Stateful(nn.Module):
    """A module that takes its tensors, in the order of `state.tensors`, from the iterator that its model passes on."""

    state: LayerState


def stateful_modules(model: nn.Module) -> list[Stateful]:
    return [module for module in model.modules() if isinstance(module, Stateful)]


def declared_state(model: nn.Module) -> tuple[LayerState, ...]:
    return tuple(module.state for module in stateful_modules(model))
