"""Who holds each page of the pool. This is only the bookkeeping, on the host."""

from collections import Counter
from collections.abc import Iterable

from dflash_trt.bundle.limits import Limits


class Pool:
    """The pages and their holders: slots and the index's blocks. A page with none is free. Dense caches have none."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.page_rows = limits, limits.page_rows
        self.size = limits.usable_pages if limits.max_total_tokens else 0
        self.free = list(range(limits.max_num_seqs, limits.max_num_seqs + self.size))
        self.holders: Counter[int] = Counter()
        self.of_slot: list[list[int]] = [[] for _ in range(limits.max_num_seqs)]

    def pages_for(self, tokens: int) -> int:
        return self._limits.pages_for(tokens) if self.size else 0

    def hold(self, pages: Iterable[int]) -> None:
        self.holders.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                self.free.append(page)

    def append(self, slot: int, page: int | None = None) -> int:
        """Give the slot a share in that page, or else a free one."""
        page = self.free.pop() if page is None else page
        self.hold([page])
        self.of_slot[slot].append(page)
        return page

    def clear(self, slot: int) -> None:
        self.release(self.of_slot[slot])
        self.of_slot[slot] = []

    def swap(self, first: int, second: int) -> None:
        self.of_slot[first], self.of_slot[second] = self.of_slot[second], self.of_slot[first]

    def held_by(self, slots: Iterable[int]) -> set[int]:
        return {page for slot in slots for page in self.of_slot[slot]}
