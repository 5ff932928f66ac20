"""One request for a page: who is asking, what has been read for it, and its answer as HTML."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse

from outbox.console import terminal
from outbox.console.dashboard import access
from outbox.console.dashboard.actions import ActionRunner
from outbox.console.dashboard.cache import GRACE_SECONDS, Cache
from outbox.console.dashboard.filters import RELAY
from outbox.console.dashboard.reads import STATEMENT_SECONDS, Reads
from outbox.consumers.messages.envelope import text
from outbox.monitoring.problems import problems
from outbox.monitoring.snapshot import Snapshot
from outbox.timing import duration

T = TypeVar("T")

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Site:
    schema: str
    authenticator: access.Authenticator | None  # None without a token
    reads: Reads
    cache: Cache
    actions: ActionRunner


class PageContext:
    def __init__(self, site: Site, request: Request) -> None:
        self.site, self.request, self.query = site, request, request.query_params
        self.session = (
            site.authenticator.session(request.cookies.get(access.COOKIE, "")) if site.authenticator else None
        )
        mount = request.scope.get("root_path", "").rstrip("/")
        self.prefix, self.path = quote(mount), request.scope["path"].removeprefix(mount)
        self.snapshot: Snapshot | None = None
        self._read_at = time.monotonic()

    @property
    def who(self) -> str:
        assert self.session
        return f"{self.session.name or 'somebody'!a} at {access.address(self.request)} (session {self.session.id[:8]})"

    async def read(self, method: Callable[..., T], *arguments: Hashable, shared: bool = True) -> T:
        name = (method, arguments) if shared else object()
        answer = await self.site.cache.get(name, partial(method, *arguments), STATEMENT_SECONDS + 1)
        self._read_at = min(self._read_at, answer.at)
        return cast(T, answer.value)

    async def take_snapshot(self) -> Snapshot:
        self.snapshot = await self.read(self.site.reads.snapshot)
        return self.snapshot

    def url(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        return self.prefix + path + "?" * bool(given) + urlencode(given, doseq=True)

    def redirect(self, path: str) -> RedirectResponse:
        return RedirectResponse(self.url(path), 303)

    async def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        """The menu's counts come from the snapshot, which can wait seconds for Kafka. They are left out if it does."""
        if self.snapshot is None:
            with suppress(Exception):
                snapshot = self.site.reads.snapshot
                self.snapshot = (await self.site.cache.get((snapshot, ()), snapshot, GRACE_SECONDS)).value
        return self.render(template, status, **values)

    def render(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        common = {"context": self, "url": self.url, "session": self.session, "snapshot": self.snapshot}
        common |= {
            "problems": problems(self.snapshot) if self.snapshot else [],
            "age": time.monotonic() - self._read_at,
        }
        html = _templates.get_template(f"{template}.html").render(common | values)
        return HTMLResponse(html.encode(errors="backslashreplace"), status)


def _plain(value: object) -> str:
    """Control and direction characters are spelt out, so that one key cannot pass for another."""
    return "\u2013" if value is None else terminal.plain(text(value) if isinstance(value, bytes) else value)


def _lines(value: str) -> str:
    return "\n".join(map(terminal.plain, value.replace("\r\n", "\n").replace("\t", "    ").rstrip("\n").split("\n")))


def _utc(at: datetime, precision: str = "seconds") -> str:
    return at.astimezone(UTC).replace(tzinfo=None).isoformat(" ", precision)


def _relative(at: datetime) -> str:
    seconds = (datetime.now(UTC) - at).total_seconds()
    if abs(seconds) < 1:
        return "now"
    span = duration(round(abs(seconds))).replace(".0 ", " ")
    return f"{span} ago" if seconds > 0 else f"in {span}"


def _duration(span: float | timedelta) -> str:
    return duration(max(0, span.total_seconds() if isinstance(span, timedelta) else span))


_templates = Environment(
    loader=FileSystemLoader(FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(RELAY=RELAY)
_templates.filters.update(plain=_plain, lines=_lines, utc=_utc, relative=_relative, duration=_duration)
_templates.filters.update(number="{:,}".format, text=text)
