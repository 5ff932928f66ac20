"""The operator's web pages.

A request passes `access`, and then the `app` routes it to `pages`, `dead`, `events`, `pauses` or `incidents`, with a
`page_context`. They call `reads` through the `cache`, `redaction` takes out what could quote a payload, and `display`
writes the values. Replays and discards run in the background, as `actions`.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from outbox.errors import ConfigurationError
from outbox.settings import current

if TYPE_CHECKING:
    from starlette.applications import Starlette

__all__ = ["create_app"]


def create_app(*, app_checks_access: bool = False) -> "Starlette":
    """An ASGI app on this process's settings, to mount under any prefix. It connects only when a page is asked for.

    Without a `dashboard_token` it is read-only, hides payloads, and serves only loopback. `app_checks_access` lifts
    the last of these, for an application that lets only its operators reach the mount.
    """
    require_extra()
    from outbox.console.dashboard.app import build

    return build(current(), app_checks_access=app_checks_access)


def require_extra(*also: str) -> None:
    if not all(map(find_spec, ("jinja2", "python_multipart", "starlette", "uvicorn", *also))):
        raise ConfigurationError("The dashboard needs its extra. Run: pip install 'sqlalchemy-outbox-relay[dashboard]'")
