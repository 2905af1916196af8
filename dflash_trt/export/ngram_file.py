"""Writing the table of n-grams a piece at a time, since it can be larger than the machine's memory."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from dflash_trt.base.device import within_reach
from dflash_trt.base.progress import progress_bar
from dflash_trt.bundle.manifest import NGRAMS, Manifest
from dflash_trt.bundle.ngram_table import NgramTable, RowLayout
from dflash_trt.checkpoints.ngram_shards import NgramShards
from dflash_trt.checkpoints.weights import TargetWeights
from dflash_trt.export.weights_file import converted
from dflash_trt.quant import rounding
from dflash_trt.quant.packed import Packed

ROWS_AT_ONCE = 1 << 17


def encoded_pieces(shards: NgramShards, manifest: Manifest, layout: RowLayout) -> Iterator[Tensor]:
    """Yield the table's rows as the bundle holds them, int32 [some rows, words] at a time."""
    keeps_its_codes = manifest.ngram_matrix(layout.settings).keeps_its_codes(manifest.quantization)
    for shard in shards.pieces():
        for piece in shard.split() if isinstance(shard, Packed) else shard.split(ROWS_AT_ONCE):
            if isinstance(piece, Packed) and keeps_its_codes:
                yield layout.encoded(piece.with_scales_in(layout.dtype))
                continue
            values = converted("the n-grams", piece.expanded() if isinstance(piece, Packed) else piece, layout.dtype)
            rows = rounding.quantize(values, layout.format.kind, layout.dtype) if layout.format else values
            yield layout.encoded(rows)


def table_in_memory(weights: TargetWeights, manifest: Manifest, device: torch.device) -> NgramTable | None:
    """Read a checkpoint's table, if it has one, for running it without a bundle."""
    if not ((shards := weights.ngram_shards) and (layout := RowLayout.of(manifest))):
        return None
    words, first = torch.empty(layout.settings.rows, layout.words, dtype=torch.int32), 0
    for piece in encoded_pieces(shards, manifest, layout):
        words[first : first + len(piece)] = piece
        first += len(piece)
    hash_tables = {name: table.to(device) for name, table in shards.hash_tables().items()}
    return NgramTable(layout, within_reach(words, device), hash_tables)


def write_ngrams(folder: Path, shards: NgramShards, manifest: Manifest, layout: RowLayout) -> None:
    progress = progress_bar("Exporting n-grams", layout.settings.rows, unit=" rows", unit_scale=True)
    with (folder / NGRAMS).open("wb") as file, progress as bar:
        for words in encoded_pieces(shards, manifest, layout):
            file.write(words.numpy().data)
            bar.update(len(words))
