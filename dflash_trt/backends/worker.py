"""The process of every rank but the first. It holds its shard of the target, and does what the first rank says."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.backends.ranks.workers import ALIVE, HEARTBEAT_S, READY, STARTED, Handle
from dflash_trt.base.device import set_device
from dflash_trt.base.errors import reason_of


def main() -> None:
    connection, folder, speaking = Connection(int(sys.argv[1])), Path(sys.argv[2]), threading.Lock()

    def say(message: str) -> None:
        try:
            with speaking:
                connection.send(message)
        except OSError:  # the first rank has gone, and the main thread may be waiting for it on the device
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    def beat() -> None:
        while True:
            say(ALIVE)
            time.sleep(HEARTBEAT_S)

    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        _serve_calls(connection, folder, say)
    except Exception as error:
        say(reason_of(error))
    # The first rank now ends this process. If its own death was the cause, the heartbeat finds that out and cleans up.
    heartbeat.join()


def _serve_calls(connection: Connection, folder: Path, say: Callable[[str], None]) -> None:
    deployment, bundle = connection.recv()
    set_device(deployment.device)
    say(STARTED)
    tp_group = TensorParallelGroup.meet(folder, bundle.rank, bundle.manifest.ranks, deployment.device)
    backend = deployment.open_rank(bundle, tp_group)
    kept: dict[Handle, Any] = {}
    with backend.active():
        backend.try_round_kernels()
        say(READY)
        while True:
            dropped, call = connection.recv()
            for handle in dropped:
                del kept[handle]
            call.run(backend, kept)


if __name__ == "__main__":
    main()
