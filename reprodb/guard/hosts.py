"""The hosts that the user lets a script send to."""

from __future__ import annotations

import contextlib
import fnmatch
import ipaddress
import re
import socket
from typing import Iterable, Sequence

DNS_PORT = 53
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:]+)\]|(?P<name>[\w*.-]+))(?::(?P<port>\d{1,5}))?")


def parsed(typed: str) -> tuple[str, int | None]:
    """The name and any port. Raises ValueError, with the end of a sentence."""
    found = _HOST.fullmatch(typed.lower())
    if not found or int(found["port"] or 0) > 65535:
        raise ValueError(f"must be a host such as db.example.com or localhost:6379, not {typed!r}.")
    return found["v6"] or found["name"], int(found["port"]) if found["port"] else None


def spelled(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(address: str) -> bool:
    """Whether an IP address is this machine's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((address, 0))
        return True
    return False


def _plain(address: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Address(address).ipv4_mapped or address)
    return address


class Hosts:
    def __init__(self, typed: Sequence[str]) -> None:
        self._allowed = [parsed(each) for each in typed]
        self._addresses: dict[str, set[str]] = {}

    def allow(self, names: Iterable[str], port: int) -> bool:
        """`names` are all that the other end is known by, its IP address among them."""
        known = {_plain(name.lower()) for name in names if name}
        for host in (host for host, only in self._allowed if only in (None, port)):
            if fnmatch.filter(known, host) or known & self._addresses.get(host, set()):
                return True
            if "*" not in host and known & self._look_up(host):
                return True
        return port == DNS_PORT

    def _look_up(self, host: str) -> set[str]:
        """A name may have other addresses each time, so all are kept."""
        addresses = self._addresses.setdefault(host, set())
        with contextlib.suppress(OSError, UnicodeError):
            addresses.update(str(found[4][0]) for found in socket.getaddrinfo(host, None))
        return addresses
