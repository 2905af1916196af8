"""The further ranks as threads, which spares each test the seconds in which a process imports torch."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from os import dup
from pathlib import Path
from socket import SHUT_RDWR, socket
from types import SimpleNamespace

from dflash_trt.backends import worker
from dflash_trt.backends.ranks import workers


class Process(threading.Thread):
    def __init__(self, command, pass_fds, **options):
        super().__init__(daemon=True)
        self._connection, self._end = Connection(dup(pass_fds[0])), socket(fileno=dup(pass_fds[0]))
        self._folder = Path(command[-1])
        self.start()

    def run(self):
        try:
            worker._serve_calls(self._connection, self._folder, self._connection.send)
        except Exception as error:
            with suppress(OSError):
                self._connection.send(repr(error))

    def kill(self):
        with suppress(OSError):
            self._end.shutdown(SHUT_RDWR)

    def wait(self):
        self.join(10)  # torch aborts the process if a store's folder is removed while this thread lets go of it
        return -9


def install(monkeypatch):
    monkeypatch.setattr(workers, "subprocess", SimpleNamespace(Popen=Process, DEVNULL=None))
    monkeypatch.setattr(workers, "SILENCE_S", 1e9)  # they have no heartbeat
