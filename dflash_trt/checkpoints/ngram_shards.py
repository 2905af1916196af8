"""A checkpoint's table of n-grams, which it holds in many shards, and the constants of its hashes."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.models.ngrams import FP4_ROWS, FP8_ROWS, HASH_TABLES, NgramSettings
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed

_FORMATS = {"F8_E4M3": FP8_ROWS, "U8": FP4_ROWS}


class NgramShards:
    def __init__(self, checkpoint: Checkpoint, target: TargetSettings, settings: NgramSettings) -> None:
        """Check that the shards make up the table that the config describes."""
        self._checkpoint, self._settings = checkpoint, settings
        self._stem = checkpoint.text_name(target.stored_name(settings.stem))
        pattern = re.compile(re.escape(self._stem) + r"ngram_embedding\.(?:shard_(\d+)\.)?weight")
        numbered = {int(found[1] or 0): name for name in checkpoint.shapes if (found := pattern.fullmatch(name))}
        self._names = [numbered[number] for number in sorted(numbered)]
        types = {checkpoint.types[name] for name in self._names}
        shapes = [checkpoint.shapes[name] for name in self._names]
        if len(types) > 1:
            raise self._fault("its shards have different types")
        # The type decides, since releases list the table among what is not quantised even when it is.
        self.format = _FORMATS.get(types.pop()) if types else None
        columns = settings.row_size // (KINDS[self.format.kind].in_a_byte if self.format else 1)
        rows = sum(shape[0] for shape in shapes)
        if rows != settings.rows or {shape[1:] for shape in shapes} != {(columns,)}:
            raise self._fault(f"its shards do not have {settings.rows:,} rows of {settings.row_size} values together")

    def pieces(self) -> Iterator[Tensor | Packed]:
        """Yield the table a shard at a time, as it is stored."""
        for name in self._names:
            values = self._checkpoint.tensor(name)
            if self.format is None and not values.is_floating_point():
                raise self._fault(f"`{name}` is {values.dtype}, which is no known form of it")
            yield (
                values
                if self.format is None
                else Packed(self.format.kind, values.view(torch.uint8), self._scales(name))
            )

    def _scales(self, shard: str) -> Tensor:
        """Give a shard's scales [rows, groups]. FP8 has one for the table, and NVFP4 one for each group besides."""
        rows, common = self._checkpoint.shapes[shard][0], self._stem + "ngram_embedding.weight_scale"
        if self.format and self.format.group:
            groups = self._settings.row_size // self.format.group
            return self._floats(shard + "_scale", rows, groups) * self._floats(common + "_2", 1, 1)
        return self._floats(common, 1, 1).expand(rows, 1)

    def _floats(self, name: str, *shape: int) -> Tensor:
        if name not in self._checkpoint.shapes or math.prod(self._checkpoint.shapes[name]) != math.prod(shape):
            raise self._fault(f"`{name}` should hold {math.prod(shape):,} scales")
        return self._checkpoint.tensor(name).float().view(shape)

    def hash_tables(self) -> dict[str, Tensor]:
        settings, tables = self._settings, {}
        for table, stored in HASH_TABLES.items():
            length = settings.longest if table == "ngram_multipliers" else settings.heads
            name = self._stem + stored
            if self._checkpoint.shapes.get(name) != (length,) or self._checkpoint.types[name] != "I64":
                raise self._fault(f"`{name}` should hold {length} integers of 64 bits")
            tables[table] = self._checkpoint.tensor(name)
        sizes, offsets = tables["ngram_sizes"], tables["ngram_offsets"]
        if sizes.min() < 1 or offsets.min() < 0 or (offsets + sizes).max() > settings.rows:
            raise self._fault("its heads reach beyond its rows")
        return tables

    def _fault(self, problem: str) -> DFlashError:
        return DFlashError(
            f"The table of n-grams in {self._checkpoint.source} does not match its config: {problem}. "
            "Download the checkpoint again."
        )
