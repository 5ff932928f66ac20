"""Serve /metrics, /livez and /readyz."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Generic, TypeVar

from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from outbox.errors import ConfigurationError
from outbox.monitoring import lag
from outbox.settings import Settings

log = logging.getLogger("outbox.metrics")

T = TypeVar("T")

FRESH_SECONDS = 0.5


class _Cached(Generic[T]):
    """One call at a time, whose answer serves everybody for a moment, so that no rate of requests can load a server."""

    def __init__(self, ask: Callable[[], T]) -> None:
        self._ask, self._lock, self._answered_at = ask, threading.Lock(), -math.inf

    def __call__(self) -> T:
        with self._lock:
            if time.monotonic() - self._answered_at > FRESH_SECONDS:
                self._answer = self._ask()
                self._answered_at = time.monotonic()
            return self._answer


@contextmanager
def serving(
    settings: Settings, registry: Collector, stalled: Callable[[], list[str]], unready: Callable[[], list[str]]
) -> Iterator[None]:
    """`stalled` gives the reasons for failing /livez, and `unready` the service's own for failing /readyz.

    Failing /livez gets the process restarted, which mends no outage, so it asks neither PostgreSQL nor Kafka.
    """
    metrics, no_broker = _Cached(lambda: generate_latest(registry)), _Cached(lambda: lag.unreachable(settings))

    def not_ready() -> list[str]:
        return stalled() or unready() or ["no Kafka broker answers"] * bool(no_broker())

    class Request(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(200, metrics())
            elif probe := {"/livez": stalled, "/readyz": not_ready}.get(path):
                reasons = probe()
                self._answer(503 if reasons else 200, "\n".join([*(reasons or ["ok"]), ""]).encode())
            else:
                self._answer(404, b"Try /metrics, /livez or /readyz.\n")

        def _answer(self, status: int, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with _listen(settings.metrics_host, settings.metrics_port or 0, Request) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="outbox-metrics", daemon=True).start()
        log.info("Serving /metrics, /livez and /readyz on %s port %d.", *server.server_address[:2])
        try:
            yield
        finally:
            server.shutdown()


def _listen(host: str, port: int, request: type[BaseHTTPRequestHandler]) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            log.debug("A request has failed.", exc_info=True)  # usually a scraper that has stopped waiting

    try:
        return Server((host, port), request)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot serve metrics on {host} port {port}: {error.strerror}. "
            "Give each process its own metrics_port, and a metrics_host of this machine."
        ) from None
