"""Serve the dashboard by itself."""

import logging
import socket

import uvicorn

from outbox.console.dashboard.access import is_loopback
from outbox.console.dashboard.app import build
from outbox.errors import ConfigurationError
from outbox.settings import Settings

log = logging.getLogger("outbox.dashboard")


def serve(settings: Settings, host: str, port: int) -> None:
    if not settings.dashboard_token and not is_loopback(host):
        raise ConfigurationError(
            f"Without a token the dashboard listens only on loopback, and {host!r} is not. Set OUTBOX_DASHBOARD_TOKEN."
        )
    app = build(settings, app_checks_access=False)
    with _listen(host, port) as listener:
        mode = "Sign in with the token" if settings.dashboard_token else "With no token it is read-only"
        name = f"[{host}]" if ":" in host else host
        log.info("The dashboard is at http://%s:%d/ (%s.)", name, listener.getsockname()[1], mode)
        # An access log would record the keys and the error texts that operators search for.
        config = uvicorn.Config(app, log_config=None, access_log=False, server_header=False, ws="none")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ConfigurationError(
            f"Cannot listen on {host!r}, port {port}: {reason.partition(' (')[0]}. Choose another --host or --port."
        ) from None
