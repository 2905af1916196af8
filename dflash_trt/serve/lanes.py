"""Threads for work that is too slow for the event loop, arranged so that no client's work holds another's for long."""

import asyncio
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

SMALLEST_BYTES, GROWTH = 16 << 10, 8  # of the work in the first lane, and from each lane to the next
OLDEST_EVERY = 8
Value = TypeVar("Value")


class _Lane:
    """One thread. The newest work goes first, so a backlog delays those who made it. Now and then the oldest does."""

    def __init__(self) -> None:
        self._thread, self._turns = ThreadPoolExecutor(1, "dflash-trt-lane"), count(1)
        self._waiting: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()

    def submit(self, work: Callable[[], Value]) -> Future[Value]:
        future = Future[Value]()
        self._waiting[future] = work
        future.add_done_callback(lambda done: self._waiting.pop(done, None))  # which frees what is cancelled
        self._thread.submit(self._run_one)
        return future

    def _run_one(self) -> None:
        with suppress(KeyError):  # all that waited has been cancelled
            future, work = self._waiting.popitem(last=next(self._turns) % OLDEST_EVERY > 0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
                finally:
                    del future, work  # an error's traceback holds this frame, which would keep the request in a cycle


class Lanes:
    """A lane for each size of work, so that nothing waits for much larger work than its own."""

    def __init__(self) -> None:
        self._lanes: defaultdict[int, _Lane] = defaultdict(_Lane)

    async def run(self, size: int, work: Callable[[], Value]) -> Value:
        """Do work on that many bytes. If this is cancelled before the work begins, it is never done."""
        lane = math.ceil(math.log(max(size, SMALLEST_BYTES) / SMALLEST_BYTES, GROWTH))
        return await asyncio.wrap_future(self._lanes[lane].submit(work))
