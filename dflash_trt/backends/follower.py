"""The process of every rank but the first. It holds its share of the target, and does what the first rank says."""

import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from dflash_trt.backends.base import Backend, explaining_memory_errors
from dflash_trt.backends.ranks.followers import ALIVE, HEARTBEAT_S, READY, STARTED
from dflash_trt.backends.ranks.peers import Peers
from dflash_trt.backends.shared_target import Call, Kept, Share
from dflash_trt.base.errors import DFlashError


def main() -> None:
    connection, speaking = Connection(int(sys.argv[1])), threading.Lock()

    def say(message: str) -> None:
        try:
            with speaking:
                connection.send(message)
        except OSError:  # the first rank has gone, and the main thread may be waiting for it on the device
            os._exit(1)

    def beat() -> None:
        while True:
            say(ALIVE)
            time.sleep(HEARTBEAT_S)

    threading.Thread(target=beat, daemon=True).start()
    try:
        _follow(connection, say)
    except Exception as error:
        say(f"{error!s:.400}" if isinstance(error, DFlashError) else f"{type(error).__name__}: {error!s:.400}.")
    os._exit(1)


def _follow(connection: Connection, say: Callable[[str], None]) -> None:
    folder, (route, bundle, *settings) = connection.recv()
    if route.device.type == "cuda":
        torch.cuda.set_device(route.device)
    say(STARTED)
    peers = Peers.meet(folder, bundle.rank, bundle.manifest.ranks, route.device)
    with explaining_memory_errors():
        backend = route.open_own(bundle, *settings, peers)
    kept: dict[int, Any] = {}
    with backend.active():
        backend.try_round_kernels()
        say(READY)
        while True:
            dropped, call = connection.recv()
            for key in dropped:
                del kept[key]
            _do(call, backend, kept)


def _do(call: Call, backend: Backend, kept: dict[int, Any]) -> None:
    if call.owner is None:
        slots, shares_state = call.arguments
        if shares_state and not backend.shares_state:
            backend.share_state()
        result = Share(backend, torch.empty(0), slots)
    else:
        arguments = (kept[own.key] if isinstance(own, Kept) else own for own in call.arguments)
        result = getattr(kept[call.owner.key], call.method)(*arguments)
    if call.result:
        kept[call.result.key] = result


if __name__ == "__main__":
    main()
