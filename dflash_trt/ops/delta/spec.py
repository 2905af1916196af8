"""The sizes of a recurrent layer, and what a step of it takes."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from dflash_trt.ops.attention.layout import as_bits

LONGEST_SOLVED = 256  # rows that standard operators solve at once. The work grows with their cube
UNIT_EPSILON = 1e-6  # of the norm that gives queries and keys the length 1


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int = 1
    key_size: int = 1
    value_heads: int = 1  # neighbours share a key head
    value_size: int = 1
    tail_rows: int = 1  # the earlier inputs that the convolution sees

    @property
    def channel_parts(self) -> list[int]:
        """Give the widths of a row's queries, keys and values."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]

    @property
    def channels(self) -> int:
        return sum(self.channel_parts)

    @property
    def update_parts(self) -> list[int]:
        """Give the widths of a row's keys, corrections, logarithms of decay, and inputs to the convolution."""
        return [*self.channel_parts[1:], self.value_heads, self.channels]


@dataclass
class DeltaWeights:
    filters: Tensor  # [tail_rows + 1, C], the last for a row's own input
    log_rate: Tensor  # [h], of the decay
    rate_bias: Tensor  # [h]


@dataclass(eq=False)
class Ancestry:
    """How the rows of a step descend from each other. All recurrent layers share it."""

    depth: Tensor  # [B, S]. In a step that commits itself, padding has -1
    ancestors: Tensor  # [B, S, S]

    @cached_property
    def bits(self) -> Tensor:
        return as_bits(self.ancestors)
