"""Serve /metrics and /healthz from a process of its own.

The process that validates forks, so it must have no threads; and a scrape must be answered while a run hangs.
"""

import contextlib
import json
import math
import os
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from gpuvalidate.api import values
from gpuvalidate.errors import UsageError

MOST_CLIENTS = 32
CLIENT_SECONDS = 5


class Address(NamedTuple):
    host: str  # empty for every address
    port: int

    @classmethod
    def parse(cls, text: str, source: str) -> "Address":
        """Return the address in HOST:PORT. The UsageError for other text starts with `source`."""
        try:
            return cls(*values.address(text))
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None

    def __str__(self) -> str:
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"


class MetricsServer:
    """A context manager. Start it within `signals.deferred()`: it ends with its parent, not on a signal."""

    def __init__(self, address: Address) -> None:
        with _listen(address) as listener:
            self.address = Address(address.host, listener.getsockname()[1])
            updates, out = os.pipe()
            pid = os.fork()
            if pid == 0:
                try:
                    os.close(out)
                    _serve(listener, updates)
                finally:
                    os._exit(0)
        os.close(updates)
        self._pid = pid
        self._pipe = out

    def show(self, metrics: str, next_within: float) -> None:
        """Serve this text. /healthz fails unless the next call comes within that many seconds."""
        data = json.dumps([metrics, time.monotonic() + next_within]).encode() + b"\n"
        try:
            while data:
                data = data[os.write(self._pipe, data) :]
        except BrokenPipeError:
            raise RuntimeError("the metrics server's process is gone") from None

    def __enter__(self) -> "MetricsServer":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._pipe)
        os.waitpid(self._pid, 0)


def _listen(address: Address) -> socket.socket:
    """Return a listening socket. With no host it takes IPv4 and IPv6, where the machine has both."""
    both = not address.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET
    if both or ":" in address.host:
        family = socket.AF_INET6
    try:
        return socket.create_server(tuple(address), family=family, dualstack_ipv6=both)
    except OSError as error:
        if error.errno and error.errno > 0:  # the resolver's numbers are negative
            raise UsageError(f"cannot listen on {address}: {os.strerror(error.errno)}") from None
    except TypeError:  # what bind says of a name that cannot be encoded
        pass
    raise UsageError(f"cannot listen on {address}: unknown host")


def _serve(listener: socket.socket, updates: int) -> None:
    """Answer requests, with the page that last came through the pipe, until the pipe closes."""
    server = _Server(listener)
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    with open(updates) as lines:
        for line in lines:
            server.metrics, server.overdue_at = json.loads(line)


class _Server(socketserver.ThreadingTCPServer):
    """A thread for each client. With too many, the oldest is dropped, so idle ones cannot keep a new one out."""

    daemon_threads = True

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.metrics = ""
        self.overdue_at = math.inf
        self._clients: list[socket.socket] = []  # oldest first
        self._lock = threading.Lock()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._clients.append(request)
            if len(self._clients) > MOST_CLIENTS:
                with contextlib.suppress(OSError):
                    self._clients.pop(0).shutdown(socket.SHUT_RDWR)  # which ends its thread
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            if request in self._clients:
                self._clients.remove(request)
            request.close()

    def handle_error(self, *_: object) -> None:
        """Say nothing: a client that hung up is not worth a traceback."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = CLIENT_SECONDS

    def _page(self) -> tuple[int, str]:
        """Return the HTTP status and the text for the requested path."""
        path = self.path.partition("?")[0]
        if path == "/metrics":
            return 200, self.server.metrics
        if path != "/healthz":
            return 404, "try /metrics or /healthz\n"
        if time.monotonic() < self.server.overdue_at:
            return 200, "ok\n"
        return 503, "the next run is overdue\n"

    def do_GET(self) -> None:
        status, text = self._page()
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log nothing: scrapes would drown the log."""
