"""Which prefixes an engine holds anywhere, told to a router as chains of hashed blocks."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from dflash_trt.bundle.limits import SMALLEST_PAGE

BLOCK_TOKENS = SMALLEST_PAGE  # so that every page holds whole blocks


@dataclass(frozen=True)
class Stored:
    parent: int | None  # the hash of the block before
    hashes: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class Removed:
    hashes: list[int]


Listener = Callable[[Stored | Removed], object]


class Holdings:
    """Slots and the index may hold the same block. The listener hears only of the first and of the last."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener, self._holders = listener, Counter[int]()

    @property
    def has_listener(self) -> bool:
        return self._listener is not None

    def add(self, scope: Hashable, tokens: np.ndarray, before: Sequence[int] = ()) -> list[int]:
        """Gives the hashes of the tokens' whole blocks, which follow those `before`. Salted ones are told to nobody."""
        if not self._listener or scope is not None:
            return []
        chain: list[int | None] = [before[-1] if before else None]
        hashes, whole = [], tokens[: len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS]
        for block in whole.reshape(-1, BLOCK_TOKENS):
            digest = blake2b(repr(chain[-1]).encode() + block.tobytes(), digest_size=8).digest()
            hashes.append(int.from_bytes(digest, "little") >> 1)
            chain.append(hashes[-1])
        known = next((index for index, own in enumerate(hashes) if own not in self._holders), len(hashes))
        self._holders.update(hashes)
        if known < len(hashes):
            self._listener(Stored(chain[known], hashes[known:], whole[known * BLOCK_TOKENS :].tolist()))
        return hashes

    def remove(self, hashes: Sequence[int]) -> None:
        self._holders.subtract(hashes)
        if self._listener and (gone := [own for own in reversed(hashes) if not self._holders[own]]):
            for own in gone:
                del self._holders[own]
            self._listener(Removed(gone))
