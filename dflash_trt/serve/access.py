"""Who may use the server: the holders of its keys, or without one the programs that can reach it, but no web page."""

import hmac
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fastapi import Request
from starlette.exceptions import HTTPException

HEALTH, METRICS = "/health", "/metrics"


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # names for the server, beside its addresses, localhost and the machine's own
    is_on_loopback: bool = True

    def admit(self, request: Request, route: str) -> int | None:
        """Refuse a request that may not use that route. Give which of the keys it has, if any."""
        if (key := self._key_of(request)) is not None or route == HEALTH:
            return key
        if self.keys and not (route == METRICS and self._is_local):
            advice = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        # Starlette's middleware does neither: it lets a page's POST through, and takes no address for a host.
        if (origin := request.headers.get("origin")) is not None and not {origin, "*"} & set(self.origins):
            raise HTTPException(403, "Pages of that origin may not call this server. Give it to --allowed-origins.")
        if not self._is_ours(request.headers.get("host", "localhost")):
            raise HTTPException(403, "This server does not answer to that host name. Give it to --allowed-hosts.")
        return None

    @property
    def _is_local(self) -> bool:
        """Whether only this machine can reach the server. A name beyond loopback means that there is a proxy."""
        return self.is_on_loopback and all(map(_names_loopback, self.hosts))

    def _key_of(self, request: Request) -> int | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        for candidate in offered:
            for index, key in enumerate(self.keys):
                if hmac.compare_digest(candidate.encode("latin-1"), key.encode()):
                    return index
        return None

    def _is_ours(self, host: str) -> bool:
        """Whether a Host header names this server. A page can point a name of its own here, but not an address."""
        name = _without_port(host)
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            names = ("localhost", "*.localhost", socket.gethostname(), *self.hosts)
            return any(fnmatchcase(name, _without_port(allowed)) for allowed in names)


def _names_loopback(host: str) -> bool:
    for spelling in (host, name := _without_port(host)):  # an IPv6 address may come without brackets
        with suppress(ValueError):
            return ipaddress.ip_address(spelling).is_loopback
    return name.rpartition(".")[2] == "localhost"


def _without_port(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")
