"""The one bridge from the engine's thread to an event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol

from dflash_trt.runtime.answer import Send, Update
from dflash_trt.runtime.jobs import Job
from dflash_trt.runtime.sequence import Sequence

Observer = Callable[[int, Update], None]


class _Queueing(Protocol):
    def submit(self, jobs: Iterable[tuple[Job, Send]]) -> list[Sequence]: ...

    def cancel(self, sequence: Sequence) -> None: ...


class Answers:
    """The updates of some requests, as (index, update). Whoever makes one must `close` it.

    The engine never waits for the reader. What a slow one has not taken is at most its answers' length.
    """

    def __init__(self, engine: _Queueing, jobs: list[Job], observe: Observer | None = None) -> None:
        """Submit the jobs. `observe` sees each update as it reaches the loop, however late it is read."""
        self._engine, self._observe, self.unfinished = engine, observe, len(jobs)
        self._loop, self._inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update | Exception | None]]()
        self._sequences = engine.submit((job, partial(self._send, index)) for index, job in enumerate(jobs))

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        while self.unfinished:
            if found := await self.next():
                yield found

    async def next(self, within: float | None = None) -> tuple[int, Update] | None:
        """Give the next update, or None if there is none within that many seconds."""
        timer = None if within is None else self._loop.call_later(within, self._inbox.put_nowait, (0, None))
        try:
            index, item = await self._inbox.get()
        finally:
            if timer:
                timer.cancel()
        if isinstance(item, Exception):
            raise item
        self.unfinished -= bool(item and item.result)
        return (index, item) if item else None

    def close(self, reason: Exception | None = None) -> None:
        """Free the slots. A `reason` is raised in the reader."""
        while self._sequences:  # which also ends the cycle of references through their callbacks
            self._engine.cancel(self._sequences.pop())
        if reason:
            self._inbox.put_nowait((0, reason))

    def _send(self, index: int, item: Update | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, index, item)

    def _receive(self, index: int, item: Update | Exception) -> None:
        if self._observe and isinstance(item, Update):
            self._observe(index, item)
        self._inbox.put_nowait((index, item))
