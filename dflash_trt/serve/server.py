"""The server process: listening, answering probes while it starts, draining on a signal, and ending with its engine."""

import asyncio
import gc
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import activity, log
from dflash_trt.serve.connections import ACCEPTED_AT_ONCE, Connection, close_stalled, most_connections
from dflash_trt.serve.service import Service, UnavailableError
from dflash_trt.serve.transport import error_response

FAILURE_NOTICE_S = 3  # how long /health reports a dead engine before the process ends
BACKLOG = 2048
SWITCH_INTERVAL_S = 0.0002  # the engine's thread waits so long after every operation while another thread works


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise DFlashError(
                f"Anyone who can reach {host} could use this server. Give --api-key or set DFLASH_TRT_API_KEY. "
                "If something else guards it, give --no-api-key."
            )
        takes_both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=takes_both)
    except (OSError, UnicodeError) as error:
        raise DFlashError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None
    # Connections inherit it. Without it, a reply's body waits for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """A server whose connections have limits."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                backlog=ACCEPTED_AT_ONCE,  # asyncio takes one number for both
                log_config=None,
                log_level="error",  # a client could fill the log with its warnings
                access_log=False,
                lifespan="off",
                timeout_graceful_shutdown=2,
            )
        )
        self._listener, Connection.most = listener, most_connections()

    async def on_tick(self, counter: int) -> bool:
        if not counter:
            self._listener.listen(BACKLOG)
        close_stalled(self.server_state.connections)
        return await super().on_tick(counter)


@contextmanager
def answering_probes(listener: socket.socket) -> Iterator[None]:
    """Answer every request with 503 and what is happening, so that a long start does not look like death."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        error = UnavailableError(f"The server is starting. {activity() or 'It is loading the model'}.")
        response = error_response(Request(scope), error)
        response.headers["connection"] = "close"
        await response(scope, receive, send)

    server = _Server(app, listener)
    (thread := threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)).start()
    log.info("Starting. Until that is done, %s/health answers 503.", _url(listener))
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _DrainingServer(_Server):
    """A server that keeps answering, with 503, while it drains. Uvicorn's own would stop listening at once."""

    def __init__(self, app: ASGIApp, listener: socket.socket, service: Service, timeout: float) -> None:
        super().__init__(app, listener)
        self._service, self._timeout = service, timeout
        self._second_signal = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._service.draining:
            self._second_signal.set()
        self._service.draining = True

    async def main_loop(self) -> None:
        service = self._service
        ticking = asyncio.ensure_future(super().main_loop())
        while not (service.draining or service.engine.failure):
            await asyncio.sleep(0.1)
        if service.engine.failure:
            await asyncio.sleep(FAILURE_NOTICE_S)
        else:
            log.info("Finishing %d calls, for up to %g s.", len(service.calls), self._timeout)
        await service.drain(self._timeout, self._second_signal)
        self.should_exit = True
        await ticking


def run_server(service: Service, app: ASGIApp, listener: socket.socket, shutdown_timeout: float) -> None:
    # Requests leave cycles, so collect as often as Python does by default, but pass over all that was loaded.
    gc.freeze()
    gc.set_threshold(700, 10, 10)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    server = _DrainingServer(app, listener, service, shutdown_timeout)
    # Uvicorn takes the first two over only once its loop runs, and a closed terminal is as good a reason to drain.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, server.handle_exit)
    log.info("Serving %s at %s/v1", service.names[0], _url(listener))
    server.run([listener])
    gc.unfreeze()  # or Triton prints a page about leaks at the exit
    if service.engine.failure:
        raise DFlashError(f"{service.engine.failure} Check the bundle and the device with `dflash-trt verify`.")
