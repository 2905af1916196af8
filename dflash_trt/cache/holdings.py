"""Which prefixes an engine holds anywhere, told to a router as chains of hashed blocks."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from dflash_trt.bundle.limits import SMALLEST_PAGE

BLOCK_TOKENS = SMALLEST_PAGE  # so that every page holds whole blocks


def whole_blocks(length: int) -> int:
    """Round a number of tokens down to whole blocks. Reuse shows, so it must not tell how far a guess was right."""
    return length - length % BLOCK_TOKENS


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
    """A count of each block's holders, among slots and the index. The listener hears only of the first and the last."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener, self._holders = listener, Counter[int]()

    @property
    def has_listener(self) -> bool:
        return self._listener is not None

    def add(self, scope: Hashable, tokens: np.ndarray, before: Sequence[int] = ()) -> list[int]:
        """Hold the tokens' whole blocks, after those `before`, and give their hashes. Nobody hears of salted ones."""
        if not self._listener or scope is not None:
            return []
        chain: list[int | None] = [before[-1] if before else None]
        hashes, whole = [], tokens[: whole_blocks(len(tokens))]
        for block in whole.reshape(-1, BLOCK_TOKENS):
            digest = blake2b(repr(chain[-1]).encode() + block.tobytes(), digest_size=8).digest()
            hashes.append(int.from_bytes(digest, "little") >> 1)
            chain.append(hashes[-1])
        known = next((index for index, hash_ in enumerate(hashes) if hash_ not in self._holders), len(hashes))
        self._holders.update(hashes)
        if known < len(hashes):
            self._listener(Stored(chain[known], hashes[known:], whole[known * BLOCK_TOKENS :].tolist()))
        return hashes

    def remove(self, hashes: Sequence[int]) -> None:
        self._holders.subtract(hashes)
        if self._listener and (gone := [hash_ for hash_ in reversed(hashes) if not self._holders[hash_]]):
            for hash_ in gone:
                del self._holders[hash_]
            self._listener(Removed(gone))
