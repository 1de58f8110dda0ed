"""What Python sends: a script may download, and send nothing else but to an allowed host."""

from __future__ import annotations

import contextlib
import functools
import re
import socket
import sys
import weakref
from typing import Any

from reprodb.guard import hosts, importing, seccomp
from reprodb.guard.importing import Function
from reprodb.guard.scratch import Scratch

_START = 4096  # bytes of a message that are looked at
_REQUEST = re.compile(rb"(GET|HEAD|OPTIONS|CONNECT|POST|PUT|PATCH|DELETE) ([/h*]\S*|\S+:\d+ )")
_HOST = re.compile(rb"^host: *([\w.-]+)(?::(\d+))?", re.IGNORECASE | re.MULTILINE)
_UPGRADE = re.compile(rb"^upgrade:", re.IGNORECASE | re.MULTILINE)  # as to a WebSocket
_READING = (b"GET", b"HEAD", b"OPTIONS", b"CONNECT")
# These change nothing either: asking a cloud for a token, and the Hub for a list of files.
_ASKING = re.compile(
    rb"(https?://[^/]+)?"
    rb"(/token|/latest/api/token|[^?]*/oauth2?(/v[\d.]+)?/token|/api/[^?]*/paths-info(/[^?]*)?)"
    rb"(\?.*)?"
)
_TOKEN_SERVICE = re.compile(r"sts(\.[\w-]+)?\.amazonaws\.com")
_TLS_HANDSHAKE = b"\x16\x03"  # what follows is seen before it is encrypted
_INTERNET = (socket.AF_INET, socket.AF_INET6)


class Refused(RuntimeError):
    """Not an OSError, which clients would retry for minutes."""


class Network:
    def __init__(self, scratch: Scratch, allowed: hosts.Hosts) -> None:
        self._scratch, self._allowed = scratch, allowed
        self._begun: weakref.WeakSet[Any] = weakref.WeakSet()  # with something that may be sent

    def install(self, is_supervised: bool) -> None:
        for method in ("send", "sendall", "sendto", "sendmsg", "sendfile"):
            importing.replace("socket", f"socket.{method}", self._checking)
        for method in ("SSLSocket.send", "SSLSocket.write", "SSLObject.write"):
            importing.replace("ssl", method, self._checking)
        importing.replace("socket", "socket.listen", self._noting_the_port)
        importing.replace("multiprocessing.connection", "SocketClient", self._checking_a_client)
        if is_supervised:
            sys.addaudithook(_announce)

    def _noting_the_port(self, listen: Function) -> Function:
        def listening(server: socket.socket, *args: Any) -> None:
            listen(server, *args)
            if server.family in _INTERNET:
                self._scratch.note("ports", str(server.getsockname()[1]))

        return listening

    def _checking_a_client(self, connect: Function) -> Function:
        """It writes to its descriptor, past the socket's methods."""

        def checked(address: Any) -> Any:
            if isinstance(address, tuple):
                with socket.socket() as unused:
                    if refusal := self._refusal(unused, b"", address):
                        raise Refused(refusal)
            return connect(address)

        return checked

    def _checking(self, send: Function) -> Function:
        @functools.wraps(send)
        def checked(connection: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(connection, "family", socket.AF_INET) not in _INTERNET:
                return send(connection, *args, **kwargs)
            data: Any = args[0] if args and send.__name__ != "sendfile" else b""
            if send.__name__ == "sendmsg":
                data = b"".join(data)
                args = ([data], *args[1:])
            address = args[-1] if len(args) > 1 and isinstance(args[-1], tuple) else None
            if not (refusal := self._refusal(connection, data, address)):
                return send(connection, *args, **kwargs)
            if getattr(connection, "type", None) == socket.SOCK_DGRAM:  # which may always be lost
                return len(data)
            raise Refused(refusal)

        return checked

    def _refusal(self, connection: Any, data: Any, address: Any) -> str:
        start = bytes(memoryview(data)[:_START])
        request = _REQUEST.match(start)
        if not request and address is None and connection in self._begun:
            return ""
        if address is None and hasattr(connection, "getpeername"):
            with contextlib.suppress(OSError):
                address = connection.getpeername()
            if address is None:  # sending will say that it is not connected
                return ""
        peer, port = address[:2] if address else ("", 443)
        host = getattr(connection, "server_hostname", None) or peer
        if request and (header := _HOST.search(start)):  # the peer may be a proxy
            is_encrypted = hasattr(connection, "server_hostname")
            host, port = header[1].decode(), int(header[2] or (443 if is_encrypted else 80))
        if (
            _only_reads(request, start, host)
            or self._allowed.allow([host, peer], port)
            or self._is_own(connection, peer, port)
        ):
            self._begun.add(connection)
            return ""
        self._scratch.note("hosts", hosts.spelled(host, port))
        what = f"a {request[1].decode()} request" if request else "to send data"
        return f"reprodb refused {what} to {hosts.spelled(host, port)}"

    def _is_own(self, connection: Any, peer: str, port: int) -> bool:
        """Whether the script talks to itself, at either end of a server of its own."""
        ports = self._scratch.notes("ports")
        if not (peer and ports and hosts.is_local(peer)):
            return False
        return str(port) in ports or str(connection.getsockname()[1]) in ports


def _only_reads(request: re.Match[bytes] | None, start: bytes, host: str) -> bool:
    if request is None:
        return start.startswith(_TLS_HANDSHAKE)
    if request[1] in _READING:
        return not _UPGRADE.search(start)
    asks = _ASKING.fullmatch(request[2]) or _TOKEN_SERVICE.fullmatch(host)
    return request[1] in (b"POST", b"PUT") and bool(asks)


def _announce(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and arguments[0].family in _INTERNET:
        seccomp.announce_connection()
