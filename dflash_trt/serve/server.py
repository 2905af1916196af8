"""The server process: listening, draining on a signal, and ending when its engine does."""

import asyncio
import gc
import ipaddress
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.serve.service import Service

FAILURE_NOTICE_S = 3  # how long /health reports a dead engine before the process ends


def bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Take the address without listening yet, so that nobody connects before the engine is warm."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("Anyone who can reach %s may use this server. Consider --api-key.", host)
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> DFlashError:
    return DFlashError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.")


class _Server(uvicorn.Server):
    """Keeps answering, with 503, while it drains. Uvicorn's own handler would stop listening at once."""

    def __init__(self, config: uvicorn.Config, service: Service, timeout: float) -> None:
        super().__init__(config)
        self._service, self._timeout = service, timeout
        self._second_signal = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._service.draining:
            self._second_signal.set()
        self._service.draining = True

    async def main_loop(self) -> None:
        service = self._service
        ticking = asyncio.ensure_future(super().main_loop())
        while not (service.draining or service.failure):
            await asyncio.sleep(0.1)
        if service.failure:
            await asyncio.sleep(FAILURE_NOTICE_S)
        else:
            log.info("Finishing %d calls, for up to %g s.", len(service.calls), self._timeout)
        await service.drain(self._timeout, self._second_signal)
        self.should_exit = True
        await ticking


def run_server(service: Service, app: FastAPI, listener: socket.socket, shutdown_timeout: float) -> None:
    service.warm_up()
    # Requests leave cycles, so collect as often as Python does by default, but pass over all that was loaded.
    gc.freeze()
    gc.set_threshold(700, 10, 10)
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", access_log=False, lifespan="off", timeout_graceful_shutdown=2
    )
    server = _Server(config, service, shutdown_timeout)
    # Uvicorn takes the first two over only once its loop runs, and a closed terminal is as good a reason to drain.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(config.backlog)
    except OSError as error:  # another server bound the port while this one loaded
        raise _cannot_listen(host, port, error) from None
    log.info("Serving %s at http://%s:%d/v1", service.names[0], f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    gc.unfreeze()  # or Triton prints a page about leaks at the exit
    if service.failure:
        raise DFlashError(f"{service.failure} Check the bundle and the device with `dflash-trt verify`.")
