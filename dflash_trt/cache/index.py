"""The prefixes that outlive their slots: a tree of blocks, each in a page of the pool, on the host, or both."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dflash_trt.cache.holdings import Holdings, whole_blocks
from dflash_trt.cache.host import HostCopy
from dflash_trt.cache.pool import Pool

MOST_BRANCHES = 128  # after one block, since every request is compared with them all
RECORD_BYTES = 2048  # that Python takes for a block or a point, roughly

SaveRows = Callable[[int, int, int], HostCopy]  # from a page or else a slot, the first row, and the end


@dataclass(eq=False)
class Point:
    """What rings and recurrent layers held after some tokens, in both models."""

    length: int
    copy: HostCopy
    is_landmark: bool = False  # later prompts are likely to part here, however long the conversation grows meanwhile


@dataclass(frozen=True)
class Rows:
    """Where the keys and values of up to a page of tokens are."""

    start: int
    end: int
    page: int | None
    copy: HostCopy | None = None


@dataclass(eq=False)
class Block:
    parent: "Block | None"
    scope: Hashable
    start: int
    tokens: np.ndarray
    page: int | None = None
    copy: HostCopy | None = None
    points: dict[int, Point] = field(default_factory=dict)  # that lie within it or at its end
    children: list["Block"] = field(default_factory=list)  # the one that was used longest ago first
    hashes: list[int] = field(default_factory=list)


@dataclass
class Match:
    shared: int = 0
    rows: list[Rows] = field(default_factory=list)
    points: dict[int, Point] = field(default_factory=dict)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class PrefixIndex:
    """The cached prefixes, in two tiers: the pool and the host.

    Each tier gives up what was used longest ago. A block counts as used after its children, so they go first.
    """

    def __init__(self, pool: Pool, save_rows: SaveRows, host_budget: int, holdings: Holdings) -> None:
        self._pool, self._save_rows, self._holdings = pool, save_rows, holdings
        self.host_budget, self.host_bytes = host_budget, 0
        self._roots: dict[Hashable, Block] = {}  # prefixes of different scopes never meet
        self._on_device: OrderedDict[Block, None] = OrderedDict()
        self._on_host: OrderedDict[Block | Point, Block] = OrderedDict()  # each with its block

    def match(self, scope: Hashable, tokens: np.ndarray) -> Match:
        found, block = Match(), self._roots.get(scope)
        while block and block.children and found.shared % self._pool.page_rows == 0:
            lengths = [_reusable_length(child, tokens[found.shared :]) for child in block.children]
            for child, length in zip(block.children, lengths, strict=True):
                found.points |= {at: point for at, point in child.points.items() if at <= child.start + length}
            if not (longest := max(lengths)):
                break
            block = block.children[lengths.index(longest)]
            found.rows.append(Rows(block.start, block.start + len(block.tokens), block.page, block.copy))
            found.shared += longest
        return found

    def keep(self, scope: Hashable, tokens: np.ndarray, slot: int, points: Mapping[int, Point]) -> None:
        """Take in what a slot holds: its pages as they are, or else copies of the rows that are new."""
        size, pages, path = self._pool.page_rows, self._pool.of_slot[slot], list[Block]()
        block, room = self._roots.setdefault(scope, Block(None, scope, 0, tokens[:0].copy())), self.host_budget
        for start in range(0, len(tokens), size):
            block_tokens = tokens[start : start + size]
            block = self._child(block, start, block_tokens)
            if pages and block.page is None and len(block.tokens) == len(block_tokens):
                block.page = pages[start // size]
                self._pool.hold([block.page])
            elif not pages:
                if block.copy is None:
                    self._put_on_host(block, self._save_rows(slot, start, start + len(block_tokens)))
                if (room := room - _size(block)) < 0:  # the rest would only push out its own beginning
                    self._remove(block)
                    break
                self._on_host.move_to_end(block)
                self._trim()
            path.append(block)
        for block in reversed(path):
            self._touch(block, [point for at, point in points.items() if 0 < at - block.start <= size])
        self._trim()

    def evict_page(self) -> bool:
        """Free a page that only the index holds. Its rows go to the host, if there is a budget."""
        block = next((kept for kept in self._on_device if self._pool.holders[kept.page or 0] == 1), None)
        if block is None or block.page is None:
            return False
        if self.host_budget and block.copy is None:
            self._put_on_host(block, self._save_rows(block.page, 0, len(block.tokens)))
        self._drop_page(block)
        if block.copy is None:
            self._remove(block)
        self._trim()
        return True

    def _child(self, parent: Block, start: int, tokens: np.ndarray) -> Block:
        """Give the parent's child that begins with those tokens, and make it if there is none."""
        for child in parent.children:
            if common_length(child.tokens, tokens) == len(tokens):
                parent.children.remove(child)
                break
        else:
            child = Block(parent, parent.scope, start, tokens.copy())
            ids = tokens & 0xFFFFFFFF  # with an MTP head, the next token lies above each
            child.hashes = self._holdings.add(parent.scope, ids, parent.hashes)
        parent.children.append(child)
        if len(parent.children) > MOST_BRANCHES:
            self._remove(parent.children[0])
        return child

    def _touch(self, block: Block, points: Sequence[Point]) -> None:
        for point in points:
            if point.length not in block.points:
                if point in self._on_host:  # in a block that ended sooner, or went on in another way
                    self._drop_from_host(point)
                block.points[point.length], self._on_host[point] = point, block
                self.host_bytes += _size(point)
            self._on_host.move_to_end(block.points[point.length])
        if block.copy:
            self._on_host.move_to_end(block)
        if block.page is not None:
            self._on_device[block] = None
            self._on_device.move_to_end(block)

    def _put_on_host(self, block: Block, copy: HostCopy) -> None:
        block.copy, self._on_host[block] = copy, block
        self.host_bytes += _size(block)

    def _trim(self) -> None:
        while self.host_bytes > self.host_budget:
            oldest, block = next(iter(self._on_host.items()))
            self._drop_from_host(oldest)
            if oldest is block and block.page is None:
                self._remove(block)

    def _drop_from_host(self, item: Block | Point) -> None:
        block = self._on_host.pop(item)
        self.host_bytes -= _size(item)
        if isinstance(item, Point):
            del block.points[item.length]
        else:
            block.copy = None

    def _drop_page(self, block: Block) -> None:
        if block.page is not None:
            self._pool.release([block.page])
            self._on_device.pop(block, None)
            block.page = None

    def _remove(self, first: Block) -> None:
        """Remove a block and all that follow it."""
        assert first.parent is not None
        first.parent.children.remove(first)
        if not (root := self._roots[first.scope]).children:
            del self._roots[root.scope]
        blocks = [first]
        for block in blocks:  # which grows meanwhile
            blocks += block.children
            block.children = []
            self._drop_page(block)
            self._holdings.remove(block.hashes)
            for point in list(block.points.values()):
                self._drop_from_host(point)
            if block.copy:
                self._drop_from_host(block)


def _reusable_length(block: Block, tokens: np.ndarray) -> int:
    """Count the tokens in common, as far as the last whole block of them or the last saved point."""
    length = common_length(block.tokens, tokens)
    return max([whole_blocks(length), *(at - block.start for at in block.points if at - block.start <= length)])


def _size(item: Block | Point) -> int:
    return item.copy.nbytes + RECORD_BYTES if item.copy else 0
