"""Limits on connections, which uvicorn leaves open for as long as a client likes."""

import asyncio
import sys
import time
from collections.abc import Collection
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 1024
ACCEPTED_AT_ONCE = 16  # before any of them can be counted
SPARE_DESCRIPTORS = 3 * ACCEPTED_AT_ONCE + 32
SENDING_S, LEAST_BYTES_A_SECOND = 10, 16 << 10  # a client may fall so far behind that rate while it sends a request
READING_S, MOST_UNREAD_BYTES = 60, 256 << 20  # it may leave a reply unread for so long, and all together so much


class Connection(H11Protocol):
    """A connection that is closed when its client stalls, or when a newer one needs its place."""

    most = MOST_CONNECTIONS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard_at = self._read_at = time.monotonic()
        self.unread = 0
        if len(self.connections) > self.most and len(others := _open(self.connections)) > self.most:
            waiting = (other for other in others if other._waits_for_a_request)
            min(waiting, key=lambda other: other._heard_at).transport.abort()

    def data_received(self, data: bytes) -> None:
        self._heard_at = min(time.monotonic(), self._heard_at + len(data) / LEAST_BYTES_A_SECOND)
        super().data_received(data)

    def close_if_stalled(self, now: float) -> None:
        unread = self.transport.get_write_buffer_size()
        if not unread or unread < self.unread:
            self._read_at = now
        if not self._waits_for_a_request:
            self._heard_at = now
        self.unread = unread
        if now - self._heard_at > SENDING_S or now - self._read_at > READING_S:
            self.transport.abort()

    @property
    def _waits_for_a_request(self) -> bool:
        is_between_requests = self.cycle is None or self.cycle.response_complete
        return not self.transport.get_write_buffer_size() and (is_between_requests or self.cycle.more_body)


def close_stalled(connections: Collection[Any]) -> None:
    now = time.monotonic()
    for connection in list(connections):
        connection.close_if_stalled(now)
    if sum(connection.unread for connection in connections) > MOST_UNREAD_BYTES:
        max(connections, key=lambda connection: connection.unread).transport.abort()


def most_connections() -> int:
    """Give as many as there are descriptors for. With none left, asyncio stops accepting, and logs each try."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds() - SPARE_DESCRIPTORS
    return max(ACCEPTED_AT_ONCE, min(MOST_CONNECTIONS, int(free)))


def _open(connections: Collection[Any]) -> list[Connection]:
    return [connection for connection in connections if not connection.transport.is_closing()]
