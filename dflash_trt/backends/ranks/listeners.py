"""Making gloo's port take no more connections.

gloo listens for as long as its group lasts, and keeps every connection that it accepts. No call stops that,
and it aborts the process if its socket is shut down or closed. So the socket stays, and Linux drops what comes to it.
"""

import ctypes
import socket
import struct
import sys

import psutil

_SO_ATTACH_FILTER = 26
_DROP_EVERYTHING = struct.pack("HBBI", 0x06, 0, 0, 0)  # a filter of one instruction: return 0


def loopback_listeners() -> set[int]:
    """Give the descriptors on which this process listens on 127.0.0.1, or none on a system that has no filters."""
    if sys.platform != "linux":
        return set()
    process = psutil.Process()
    connections = process.net_connections if hasattr(process, "net_connections") else process.connections  # before 6.0
    return {c.fd for c in connections("tcp4") if c.status == psutil.CONN_LISTEN and c.laddr.ip == "127.0.0.1"}


def drop_new_connections(listener: int) -> None:
    """Have a listening socket ignore every further attempt to connect. Connections that it has accepted go on."""
    program = ctypes.create_string_buffer(_DROP_EVERYTHING)
    with socket.fromfd(listener, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program)))
