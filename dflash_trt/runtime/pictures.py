"""Prefilling a prompt among its pictures. The tower runs only for rows that are not cached, a tile at a time."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import PictureRows
from dflash_trt.base.errors import DFlashError
from dflash_trt.decode.prefill import Chunk
from dflash_trt.models.tower import Patches, TowerSettings
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.text import pixels
from dflash_trt.text.pictures import Picture, Tile

KEPT_BYTES = 256 << 20  # of the tower's latest results. A cached prefix often ends inside a picture
MOST_PREPARED = 4  # pictures whose patches wait for the tower. Each takes up to 60 MB


class PictureReader:
    """The tower's place in the scheduler. Pixels are prepared on a thread of their own, while rounds go on."""

    def __init__(self, backend: Backend, scope_of: Callable[[Sequence], Hashable], reads_ahead: bool) -> None:
        """If the drafter `reads_ahead`, a chunk needs the features of the row after it too."""
        self._backend, self._scope_of, self._beyond = backend, scope_of, int(reads_ahead)
        self._features: OrderedDict[Hashable, Tensor] = OrderedDict()  # each [N, H], on the host
        self._prepared: dict[Sequence, tuple[bytes, Future[list[Patches]]]] = {}  # each with its picture's digest
        self._thread = ThreadPoolExecutor(1, "dflash-trt-pixels")
        self.tower_runs = 0

    def next_chunk(self, sequence: Sequence, rows: int, may_run_the_tower: bool) -> Chunk | None:
        """Give a chunk of about that many rows, or None if it has to wait. It ends before a tile that is not ready."""
        start = sequence.num_cached_tokens
        coming = [tile for tile in sequence.tiles if tile.end > start]
        if may_run_the_tower and (tile := self._first_missing(sequence, coming)):
            self._advance(sequence, tile, is_due=tile.start < start + rows + self._beyond)
        end = start + rows
        if tile := self._first_missing(sequence, coming):
            self._patches(sequence, tile.picture)  # which are then ready sooner
            end = min(end, tile.start - self._beyond)
        for tile in coming if self._tower.rows_read_together else ():
            if tile.start < end < tile.end:
                end = tile.start if tile.start > start else tile.end
        if end <= start:
            return None
        chunk = sequence.next_chunk(end - start)
        return replace(chunk, pictures=self._rows_of(sequence, coming, start, start + len(chunk.tokens)))

    def wait(self, seconds: float) -> None:
        """Wait for pixels, when there is nothing else to do."""
        wait([future for _, future in self._prepared.values()], seconds, "FIRST_COMPLETED")

    def forget(self, sequence: Sequence) -> None:
        if prepared := self._prepared.pop(sequence, None):
            prepared[1].cancel()

    @property
    def _tower(self) -> TowerSettings:
        assert self._backend.tower is not None
        return self._backend.tower

    def _key(self, sequence: Sequence, tile: Tile) -> Hashable:
        return self._scope_of(sequence), tile.picture.digest, tile.number

    def _first_missing(self, sequence: Sequence, tiles: list[Tile]) -> Tile | None:
        return next((tile for tile in tiles if self._key(sequence, tile) not in self._features), None)

    def _patches(self, sequence: Sequence, picture: Picture) -> list[Patches] | None:
        """Give a picture's patches if they are ready, and otherwise see that they are prepared."""
        if sequence in self._prepared and self._prepared[sequence][0] != picture.digest:
            self.forget(sequence)
        if sequence not in self._prepared and len(self._prepared) < MOST_PREPARED:
            self._prepared[sequence] = picture.digest, self._thread.submit(_patches_of, self._tower, picture)
        _, future = self._prepared.get(sequence, (None, None))
        return future.result() if future and future.done() else None

    def _advance(self, sequence: Sequence, tile: Tile, is_due: bool) -> None:
        if not (is_due and (by_tile := self._patches(sequence, tile.picture))):
            return
        patches, places = by_tile[tile.number]
        if len(patches) != tile.end - tile.start:
            raise DFlashError(
                "The image processor gives a picture other rows than it has counted. Upgrade Transformers."
            )
        if tile.number == len(by_tile) - 1:
            self.forget(sequence)
        self._features[self._key(sequence, tile)] = self._backend.features(patches, places).to("cpu", copy=True)
        self.tower_runs += 1

    def _rows_of(self, sequence: Sequence, tiles: list[Tile], start: int, end: int) -> PictureRows:
        features, target = {}, self._backend.manifest.target
        for tile in (tile for tile in tiles if tile.start < end + self._beyond):
            self._features.move_to_end(key := self._key(sequence, tile))
            first = max(start, tile.start)
            features[first - start] = self._features[key][first - tile.start : end + self._beyond - tile.start]
        while len(self._features) > 1 and sum(kept.nbytes for kept in self._features.values()) > KEPT_BYTES:
            self._features.popitem(last=False)
        return PictureRows(target.placement(sequence.tiles, torch.arange(start, end)), features)


def _patches_of(tower: TowerSettings, picture: Picture) -> list[Patches]:
    return tower.patches(tower.processed(pixels.decoded(picture)))
