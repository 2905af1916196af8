"""The first rank's hold on the others: starting them, sending them calls, watching them and ending them."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch

from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.base.device import Event
from dflash_trt.base.errors import DFlashError

WORKER_MODULE = "dflash_trt.backends.worker"
STARTED, READY, ALIVE = "started", "ready", "alive"  # anything else that a worker says is why it has failed
HEARTBEAT_S = 0.5
SILENCE_S = 5  # after which a worker is taken to hang
STUCK_S = 60  # after which work on a GPU is


@dataclass(frozen=True)
class Handle:
    """A key for an object of which each worker keeps its own."""

    key: int = field(default_factory=count().__next__)


class Workers:
    """The processes of the other ranks. They all end if one fails, and with this process, however that ends."""

    def __init__(self, orders: Sequence[object], device: torch.device) -> None:
        """Start a worker for each of the `orders`, which say what it is to load."""
        self._watch = watch = _Watch(len(orders))
        self._turn = threading.RLock()
        self._dropped: deque[Handle] = deque()
        try:
            for connection, order in zip(watch.connections, orders, strict=True):
                with suppress(OSError):  # it has died already, and the watch says why
                    connection.send(order)
            watch.wait_until_all(STARTED)
            self.tp_group = watch.tp_group = TensorParallelGroup.meet(watch.folder, 0, 1 + len(orders), device)
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self) -> None:
        self._watch.wait_until_all(READY)

    def close(self) -> None:
        """End the processes, the group, and only then its store, which NCCL polls for as long as the group lasts."""
        self._watch.end()
        if self._watch.tp_group:
            self._watch.tp_group.close()
        shutil.rmtree(self._watch.folder, ignore_errors=True)

    def on_failure(self, tell: Callable[[Exception], None]) -> None:
        """Have the method `tell` called if a worker fails. This does not keep its object alive."""
        self._watch.listeners.append(weakref.WeakMethod(tell))

    def forget_with(self, owner: object, handle: Handle) -> None:
        """Have the workers drop what they keep under that handle, once the owner has gone."""
        weakref.finalize(owner, self._dropped.append, handle)

    @contextmanager
    def doing(self, call: object) -> Iterator[None]:
        """Send a call ahead. In the block, the first rank does its own part."""
        watch = self._watch
        with self._turn:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            try:
                for connection in watch.connections:
                    connection.send((dropped, call))
                yield
            except (OSError, RuntimeError):
                if watch.has_failed.wait(2 * HEARTBEAT_S):  # then this is only its consequence
                    raise DFlashError(watch.failure) from None
                raise

    def expect(self, event: Event) -> None:
        """Have the watch report a failure unless the GPU reaches the event soon."""
        self._watch.expected = event, time.monotonic()


class _Watch(threading.Thread):
    def __init__(self, workers: int) -> None:
        super().__init__(name="dflash-trt-ranks", daemon=True)
        self.folder, self.failure = Path(tempfile.mkdtemp(prefix="dflash-trt-")), ""
        self.connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stages, self._changed = [""] * workers, threading.Condition()
        self.has_failed, self._has_ended = threading.Event(), False
        self.listeners: list[weakref.WeakMethod[Any]] = []
        self.tp_group: TensorParallelGroup | None = None
        self.expected: tuple[Event, float] | None = None
        # With these, the workers import what this process has.
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        for _ in range(workers):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-m", WORKER_MODULE, str(theirs.fileno()), str(self.folder)]
                # In a session of their own, Ctrl-C does not reach them, so the first rank can drain.
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True, env=variables
                )
            self._processes.append(process)
            self.connections.append(ours)
        self.start()

    def wait_until_all(self, stage: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or set(self._stages) <= {stage, READY})
        if self.failure:
            raise DFlashError(self.failure)

    def run(self) -> None:
        heard = [time.monotonic()] * len(self.connections)
        while not (failure := self._listen(heard)):
            pass
        if not self._has_ended:
            with self._changed:
                self.failure = failure
                self._changed.notify_all()
            for tell in filter(None, (listener() for listener in self.listeners)):
                tell(DFlashError(failure))
            self.has_failed.set()
            self.end()
            if self.tp_group:
                self.tp_group.abort()

    def _listen(self, heard: list[float]) -> str | None:
        """Wait briefly for the workers' messages, and say what has gone wrong, if anything has."""
        now = time.monotonic()  # before the wait, so that a pause of this process is not taken for their silence
        speaking = wait(self.connections, HEARTBEAT_S)
        for index, connection in enumerate(self.connections):
            if connection in speaking:
                heard[index] = time.monotonic()
                if failure := self._hear(index):
                    return f"Rank {index + 1} {failure}"
            elif self._stages[index] == READY and now - heard[index] > SILENCE_S:
                return f"Rank {index + 1} has not answered for {SILENCE_S} seconds."
        if (expected := self.expected) and now - expected[1] > STUCK_S and not expected[0].query():
            return f"The GPUs have waited for each other for {STUCK_S} seconds. Try NCCL_P2P_DISABLE=1."
        return None

    def _hear(self, index: int) -> str | None:
        try:
            message = self.connections[index].recv()
        except (EOFError, OSError):
            return f"has ended, with the status {self._processes[index].wait()}."
        if message in (STARTED, READY):
            with self._changed:
                self._stages[index] = message
                self._changed.notify_all()
        return None if message in (STARTED, READY, ALIVE) else f"has failed: {message}"

    def end(self) -> None:
        """Kill the processes, which hold nothing that must be saved."""
        self._has_ended = True
        for process in self._processes:
            process.kill()
            process.wait()
