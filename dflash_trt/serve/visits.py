"""The requests in progress: the memory that they hold together, and whether each is still wanted."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from fastapi import Request

from dflash_trt.base.errors import BusyError, RequestError

MOST_BYTES = 256 << 20  # of all requests together
ANSWERED_SHARE = 3 / 4  # of that, for those that are being answered. The rest is room for the largest body
SLOW_UPLOAD_S = 1
POLL_S = 0.1
Value = TypeVar("Value")


class Visit:
    """One request, from its first byte until its reply is sent."""

    def __init__(self, request: Request, all_visits: set["Visit"]) -> None:
        self.request, self._all = request, all_visits
        self.size = 0  # the bytes that it holds, roughly
        self.is_read = self.is_answered = False
        self._began_at = self.heard_at = time.monotonic()  # the latter is when its body ended
        self.is_unwanted = threading.Event()  # for work on other threads

    def hold(self, size: int) -> None:
        """Note its new size. If there is then too little room, end some. An answer ends only for other answers."""
        self.size = size
        answered = [visit for visit in self._all if visit.is_answered]
        self._end_some_of(answered, ANSWERED_SHARE * MOST_BYTES)
        room = MOST_BYTES - sum(visit.size for visit in answered)
        self._end_some_of([visit for visit in self._all if not visit.is_answered], room)
        self.require_room()

    def _end_some_of(self, visits: list["Visit"], room: float) -> None:
        """End visits, and take them off the list, until the rest fit."""
        while sum(visit.size for visit in visits) > room:
            visits.remove(worst := max(visits, key=Visit._burden))
            worst.is_unwanted.set()
            self._all.remove(worst)

    def _burden(self) -> tuple[float, int]:
        """Rank slow uploads first, by how much they hold and for how long, and then the others by size."""
        seconds = time.monotonic() - self._began_at
        return (self.size * seconds if seconds > SLOW_UPLOAD_S and not self.is_read else 0), self.size

    def require_room(self) -> None:
        if self.is_unwanted.is_set():
            raise BusyError("Requests hold too much memory, and this one is the slowest or largest. Try again shortly.")

    async def wait_for(self, work: Awaitable[Value], check: Callable[[], None] = lambda: None) -> Value:
        """Wait for some work. Cancel it if the client leaves, room runs out or `check` raises an error."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL_S))[0]:
                check()
                self.require_room()
                if self.is_read and await self.request.is_disconnected():  # asking would take a part of the body
                    raise RequestError("The client has left.", for_log="The client has left.")
            self.require_room()
            return task.result()
        finally:
            if not (task.cancel() or task.cancelled()):
                task.exception()  # or asyncio logs one that another error has overtaken
            del task, work


@contextmanager
def visiting(request: Request, all_visits: set[Visit]) -> Iterator[Visit]:
    all_visits.add(visit := Visit(request, all_visits))
    try:
        yield visit
    finally:
        visit.is_unwanted.set()
        all_visits.discard(visit)
