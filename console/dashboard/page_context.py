"""One request for a page: who is asking, what has been read for it, and its answer as HTML."""

import re
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse

from outbox.console.dashboard import access, display
from outbox.console.dashboard.actions import ActionRunner
from outbox.console.dashboard.cache import Cache
from outbox.console.dashboard.filters import RELAY
from outbox.console.dashboard.reads import STATEMENT_SECONDS, Reads
from outbox.monitoring.lag import Lags
from outbox.monitoring.problems import problems
from outbox.monitoring.snapshot import Snapshot
from outbox.monitoring.trace import SHORT_ID

T = TypeVar("T")

FOLDER = Path(__file__).parent
_MENU_SECONDS = 3.0
_OUR_PAGE = re.compile(
    r"/(?:(?:dead|actions|incidents|keys|events|schedules|processes|consumers)[\w/-]*(?<!/stop))?(?:\?[!-~]*)?", re.A
)


@dataclass(frozen=True)
class Site:
    schema: str
    authenticator: access.Authenticator | None  # None without a token
    reads: Reads
    cache: Cache
    kafka_cache: Cache  # of its own, so that a Kafka that does not answer delays nothing but the lags
    actions: ActionRunner

    def forget_reads(self) -> None:
        """After a change, which the next page must show."""
        self.cache.clear()
        self.kafka_cache.clear()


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

    @property
    def here(self) -> str:
        """This page's path and query."""
        query: str = self.request.scope["query_string"].decode("latin-1")
        return f"{self.path}{'?' * bool(query)}{query}"

    async def read(self, method: Callable[..., T], *arguments: Hashable, shared: bool = True) -> T:
        name = (method, arguments) if shared else object()
        answer = await self.site.cache.get(name, partial(method, *arguments), STATEMENT_SECONDS + 1)
        self._read_at = min(self._read_at, answer.at)
        return cast(T, answer.value)

    async def take_snapshot(self, *, wait_for_kafka: bool = False) -> Snapshot:
        self.snapshot = await self._with_lags(await self.read(self.site.reads.snapshot), wait=wait_for_kafka)
        return self.snapshot

    def our_page(self, given: object, otherwise: str) -> str:
        """A place to go back to comes from the request, and must not lead to another site."""
        return given if isinstance(given, str) and _OUR_PAGE.fullmatch(given) else otherwise

    def url(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        return self.prefix + path + "?" * bool(given) + urlencode(given, doseq=True)

    def redirect(self, path: str) -> RedirectResponse:
        return RedirectResponse(self.url(path), 303)

    async def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        """The menu's counts come from the snapshot. They are left out if that is slow."""
        if self.snapshot is None:
            with suppress(Exception):
                snapshot = self.site.reads.snapshot
                answer = await self.site.cache.get((snapshot, ()), snapshot, _MENU_SECONDS)
                self.snapshot = await self._with_lags(answer.value, wait=False)
        return self.render(template, status, **values)

    def render(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        common = {"context": self, "url": self.url, "session": self.session, "snapshot": self.snapshot}
        common |= {
            "problems": problems(self.snapshot) if self.snapshot else [],
            "age": time.monotonic() - self._read_at,
        }
        html = _templates.get_template(f"{template}.html").render(common | values)
        return HTMLResponse(html.encode(errors="backslashreplace"), status)

    async def _with_lags(self, snapshot: Snapshot, *, wait: bool) -> Snapshot:
        """Kafka's last answer serves while it is asked again. So `wait` applies only if there is no recent one."""
        try:
            answer = await self.site.kafka_cache.get("lags", self.site.reads.lags, STATEMENT_SECONDS if wait else 0)
        except TimeoutError:
            return Lags("it is taking too long", {}).added_to(snapshot) if wait else snapshot
        return cast(Lags, answer.value).added_to(snapshot)


@pass_context
def _owner(context: Context, stored: str | None) -> str:
    """The relay, or a consumer by its present name. Addresses use its first, as the tables do."""
    snapshot = context.get("snapshot")
    return display.plain(snapshot.name_of(stored) if snapshot and stored else stored or RELAY)


_templates = Environment(
    loader=FileSystemLoader(FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(RELAY=RELAY, SHORT_ID=SHORT_ID, key_query=display.key_query)
_templates.filters.update(plain=display.plain, lines=display.lines, key=display.key_label, number="{:,}".format)
_templates.filters.update(utc=display.utc, relative=display.relative, exact=display.exact, duration=display.length)
_templates.filters.update(owner=_owner)
