"""A table with a row for each hash of a token and the few before it. It is far too large for a graph or a GPU."""

from collections.abc import Mapping
from itertools import count, islice
from math import isqrt

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from dflash_trt.base.validation import Record
from dflash_trt.models.settings import HeadCount, Width
from dflash_trt.quant.kinds import FP4, FP8
from dflash_trt.quant.packed import MatrixFormat

# The hashes' constants by their names among a bundle's tables, with those in a checkpoint.
HASH_TABLES = {
    "ngram_multipliers": "layer_multipliers",
    "ngram_sizes": "ngram_heads_vocab_sizes",
    "ngram_offsets": "ngram_heads_offsets",
}
FP8_ROWS, FP4_ROWS = MatrixFormat(kind=FP8.name), MatrixFormat(kind=FP4.name, group=16)
_STATED_FORMATS = {"float8_e4m3fn": FP8_ROWS, "nvfp4": FP4_ROWS}


class NgramSettings(Record):
    layer: NonNegativeInt  # before which its rows are added to the streams
    longest: int = Field(ge=2, le=8)  # of the n-grams. Each length from 2 on has its own heads
    heads_each: HeadCount
    size: Width  # of all heads' rows together
    fewest_rows: int = Field(ge=2, le=1 << 30)  # of a head. Each has the next prime number of them
    rows_multiple: int = Field(ge=1, le=1 << 20)
    boundary_token: NonNegativeInt  # which ends a document, and stands for the tokens before one
    filter_size: int = Field(ge=2, le=16)  # of the convolution, which takes every `longest`-th position
    stated_type: str | None = None  # as the config names it, for planning. The tensors decide

    @property
    def stated_format(self) -> MatrixFormat | None:
        return _STATED_FORMATS.get(self.stated_type or "")

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_each

    @property
    def row_size(self) -> int:
        return self.size // self.heads

    @property
    def rows(self) -> int:
        primes = (n for n in count(self.fewest_rows) if all(n % factor for factor in range(2, isqrt(n) + 1)))
        return -(-sum(islice(primes, self.heads)) // self.rows_multiple) * self.rows_multiple

    @property
    def stem(self) -> str:
        """What the names of its tensors begin with, as a path in our modules."""
        return f"layers.{self.layer}.ple.ple_embedding."

    def hashed(self, tables: Mapping[str, Tensor], recent: Tensor) -> Tensor:
        """Give the table's rows [B, S, heads] for recent [B, S, longest], in which each row's own token is the last."""
        tokens, multipliers = recent.flip(2).unbind(2), tables["ngram_multipliers"]
        token, mixed, hashes = None, tokens[0] * multipliers[0], []
        for earlier, multiplier in zip(tokens[1:], multipliers[1:], strict=True):
            # No n-gram reaches back past the end of a document.
            token = earlier if token is None else torch.where(token == self.boundary_token, token, earlier)
            mixed = mixed ^ (token * multiplier)
            hashes.append(mixed)
        by_head = torch.stack(hashes, dim=2)[..., None] % tables["ngram_sizes"].view(-1, self.heads_each)
        return by_head.flatten(2) + tables["ngram_offsets"]
