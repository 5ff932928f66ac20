"""Loopback ports that stay reserved while their service is stopped."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tenacity import retry, retry_if_exception_type, stop_after_attempt

HOST = "127.0.0.1"
# Below the ephemeral ranges of Linux (from 32768) and macOS (from 49152), so no client socket is given one.
PORTS = range(20000, 30000)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free TCP port. Holding the UDP port of the same number keeps every other sandbox away from it."""
    with _claim() as claim:
        yield claim.getsockname()[1]


@retry(retry=retry_if_exception_type(OSError), stop=stop_after_attempt(100), reraise=True)
def _claim() -> socket.socket:
    address = (HOST, secrets.choice(PORTS))
    with ExitStack() as on_failure, socket.socket() as probe:
        claim = on_failure.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        claim.bind(address)
        probe.bind(address)
        on_failure.pop_all()
    return claim
