"""A bundle's table of n-grams. Each row is whole 32-bit words with its own scales, so that one gather reads it all."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.models.ngrams import NgramSettings
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import MatrixFormat, Packed


@dataclass(frozen=True)
class RowLayout:
    """A row's values in `dtype`, or else its scales and any zeros in `dtype` and then its codes."""

    settings: NgramSettings
    dtype: torch.dtype
    format: MatrixFormat | None

    @classmethod
    def of(cls, manifest: Manifest) -> "RowLayout | None":
        if (settings := manifest.target.ngrams) is None:
            return None
        return cls(settings, manifest.torch_dtype, manifest.ngram_matrix(settings).format(manifest.quantization))

    @property
    def _floats(self) -> int:
        size, format = self.settings.row_size, self.format
        return size if format is None else size // (format.group or size) * (1 + format.has_zeros)

    @property
    def _code_bytes(self) -> int:
        return self.settings.row_size // KINDS[self.format.kind].in_a_byte if self.format else 0

    @property
    def words(self) -> int:
        return -(-(self._floats * self.dtype.itemsize + self._code_bytes) // 4)

    @property
    def table_bytes(self) -> int:
        return self.settings.rows * self.words * 4

    def encoded(self, rows: Tensor | Packed) -> Tensor:
        """Lay rows out as int32 [N, words]. Their floats are in `dtype` already."""
        parts = [rows] if isinstance(rows, Tensor) else [rows.scale, rows.zero, rows.codes]
        data = torch.cat([part.contiguous().view(torch.uint8) for part in parts if part is not None], dim=1)
        return F.pad(data, (0, 4 * self.words - data.shape[1])).view(torch.int32)

    def decoded(self, words: Tensor) -> Tensor:
        """Give the values [..., row size] of rows [..., words]."""
        floats = words.view(self.dtype)[..., : self._floats]
        if self.format is None:
            return floats
        codes = words.view(torch.uint8).narrow(-1, self._floats * self.dtype.itemsize, self._code_bytes)
        return Packed(self.format.kind, codes, *floats.chunk(1 + self.format.has_zeros, dim=-1)).expanded(self.dtype)

    def mapped(self, path: Path) -> Tensor:
        """Map a table's file as int32 [rows, words]. Only the rows that are looked up are read."""
        if path.stat().st_size != self.table_bytes:
            raise DFlashError(
                f"{path} does not have the {self.table_bytes:,} bytes of its table. Export the bundle anew."
            )
        return torch.from_numpy(np.memmap(path, np.int32, "c", shape=(self.settings.rows, self.words)))


@dataclass(frozen=True)
class NgramTable:
    layout: RowLayout
    words: Tensor  # int32 [rows, words]
    hash_tables: Mapping[str, Tensor]

    def rows(self, numbers: Tensor) -> Tensor:
        return self.layout.decoded(self.words[numbers])

    def looked_up(self, recent: Tensor) -> Tensor:
        """Give all heads' rows side by side, [B, S, size], for tokens as `NgramSettings.hashed` takes them."""
        return self.rows(self.layout.settings.hashed(self.hash_tables, recent)).flatten(2)
