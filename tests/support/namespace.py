"""A network namespace that has only loopback, so that nothing in it can reach another machine."""

import fcntl
import socket
import struct

UNSHARE = ("unshare", "--net", "--map-root-user")


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace of its own"
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x49))  # SIOCSIFFLAGS: up, loopback, running
