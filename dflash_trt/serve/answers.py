"""The bridge from the engine's thread to an event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from dflash_trt.runtime.answer import Update
from dflash_trt.runtime.engine import Engine, on_loop
from dflash_trt.runtime.jobs import Job
from dflash_trt.serve.metrics import Metrics


class Answers:
    """The updates of some requests, as (index, update). Whoever makes one must `close` it.

    The engine never waits for the reader. What a slow one has not taken is at most its answers' length.
    """

    def __init__(self, engine: Engine, metrics: Metrics, jobs: Sequence[Job]) -> None:
        self._engine, self._metrics = engine, metrics
        self._inbox: asyncio.Queue[tuple[int, Update | Exception]] = asyncio.Queue()
        self._prompt_tokens, self._arrived = [len(job.prompt_ids) for job in jobs], time.perf_counter()
        self._last_update: dict[int, float] = {}
        sends = [on_loop(asyncio.get_running_loop(), partial(self._receive, index)) for index in range(len(jobs))]
        self._sequences = engine.submit(zip(jobs, sends, strict=True))

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        unfinished = len(self._prompt_tokens)
        while unfinished:
            index, item = await self._inbox.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= item.result is not None
            yield index, item

    def close(self, reason: Exception | None = None) -> None:
        """Free the slots. A `reason` is raised in the reader."""
        while self._sequences:  # which also ends the cycle of references through their callbacks
            self._engine.cancel(self._sequences.pop())
        if reason:
            self._inbox.put_nowait((0, reason))

    def _receive(self, index: int, item: Update | Exception) -> None:
        if isinstance(item, Update):
            since = self._last_update.get(index)
            self._metrics.observe(item, self._prompt_tokens[index], since or self._arrived, is_first=since is None)
            self._last_update[index] = time.perf_counter()
        self._inbox.put_nowait((index, item))
