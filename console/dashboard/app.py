"""The routes, the checks that come before every one of them, and the page for each kind of failure."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outbox.console.dashboard import access, dead, incidents, pages
from outbox.console.dashboard.cache import Cache
from outbox.console.dashboard.jobs import Jobs
from outbox.console.dashboard.reads import Reads
from outbox.console.dashboard.visit import FOLDER, Site, Visit
from outbox.db import database
from outbox.errors import ConfigurationError, OutboxError, SchemaError, sqlstate
from outbox.settings import Settings

log = logging.getLogger("outbox.dashboard")

View = Callable[[Visit], Awaitable[Response]]

_CANCELLED = "57014"
_NOT_LOCAL = (
    "Without a token the outbox dashboard answers only direct requests to localhost. Set OUTBOX_DASHBOARD_TOKEN.\n"
)


def build(settings: Settings, *, app_checks_access: bool) -> Starlette:
    keeper = access.Keeper(settings.dashboard_token) if settings.dashboard_token else None
    reads, cache = Reads(settings), Cache()
    site = Site(settings.schema, keeper, reads, cache, Jobs(reads.engine, cache.clear))

    def route(path: str, view: View, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            return await _answer(Visit(site, request), view)

        return Route(path, endpoint, methods=[method], name=f"outbox.{view.__name__}")

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(site.jobs.close)
        cache.close()
        reads.engine.dispose()

    routes = [
        route("/", pages.overview),
        route("/dead", dead.letters),
        route("/dead/letter", dead.letter),
        *(route(f"/dead/{verb}", dead.confirm) for verb in ("replay", "discard")),
        *(route(f"/dead/{verb}", dead.act, "POST") for verb in ("replay", "discard")),
        route("/actions", dead.actions),
        route("/actions/{id}/stop", dead.stop, "POST"),
        route("/incidents/{id}/dismiss", incidents.ask_to_dismiss),
        route("/incidents/{id}/dismiss", incidents.dismiss, "POST"),
        route("/keys", pages.held_keys),
        route("/events", pages.events),
        route("/events/{id}", pages.event),
        route("/schedules", pages.schedules),
        route("/processes", pages.processes),
        route("/login", _sign_in, "POST"),
        route("/logout", _sign_out, "POST"),
        Mount("/static", StaticFiles(directory=FOLDER / "static")),
        route("/{rest:path}", _unknown),
    ]
    gate = Middleware(_Gate, local_only=not (keeper or app_checks_access))
    return Starlette(routes=routes, middleware=[gate], lifespan=lifespan)


class _Gate:
    def __init__(self, app: ASGIApp, local_only: bool) -> None:
        self._app, self._local_only = app, local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(access.HEADERS | {"cache-control": "no-cache" if "etag" in headers else "no-store"})
            await send(message)

        refused = scope["type"] == "http" and self._local_only and not access.is_local(Request(scope))
        await (PlainTextResponse(_NOT_LOCAL, 403) if refused else self._app)(scope, receive, with_headers)


async def _answer(visit: Visit, view: View) -> Response:
    if visit.site.keeper and not visit.session and view is not _sign_in:
        query = visit.request.scope["query_string"].decode("latin-1")
        return visit.render("login", 401, wrong=False, then=visit.path + "?" * bool(query) + query)
    try:
        return await view(visit)
    except Exception as error:
        status, title, message = _explain(error)
        visit.snapshot = None
        return visit.render("error", status, title=title, message=message, passing=status == 503)


def _explain(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).phrase.capitalize(), error.detail
    if isinstance(error, SchemaError | ConfigurationError):
        return 503, "The outbox is not ready", str(error)
    if isinstance(error, OutboxError):
        return 400, "That cannot be done", str(error)
    if isinstance(error, TimeoutError) or sqlstate(error) == _CANCELLED:
        return 503, "PostgreSQL is too slow to answer", "It may be overloaded or cut off. A narrower filter may help."
    if database.is_database_error(error):
        return 503, "PostgreSQL is not available", database.describe(error)
    raise error


async def _sign_in(visit: Visit) -> Response:
    if not (keeper := visit.site.keeper):
        raise HTTPException(403, access.READ_ONLY)
    form, address = await access.read_form(visit.request), access.address(visit.request)
    name, then = str(form.get("name", "")).strip(), str(form.get("then", ""))
    if not keeper.is_token(str(form.get("token", "")).strip()):
        log.warning("Somebody at %s gave a wrong token.", address)
        await asyncio.sleep(0.5)
        return visit.render("login", 401, wrong=True, then=then)
    is_our_page = re.fullmatch(
        r"/(?:(?:dead|actions|incidents|keys|events|schedules|processes)[\w/-]*)?(?:\?[!-~]*)?", then, re.A
    )
    response = visit.redirect(then if is_our_page and not then.endswith("/stop") else "/")
    response.set_cookie(access.COOKIE, keeper.new_cookie(name), access.SESSION_SECONDS, **_cookie_scope(visit))
    return response


async def _sign_out(visit: Visit) -> Response:
    await access.read_signed_form(visit.request, visit.session)
    response = visit.redirect("/")
    response.delete_cookie(access.COOKIE, **_cookie_scope(visit))
    return response


async def _unknown(visit: Visit) -> Response:
    if visit.path == "/login":
        return visit.redirect("/")
    raise HTTPException(404, "There is no such page.")


def _cookie_scope(visit: Visit) -> dict[str, Any]:
    """Lax lets a link in an alert open a page. No GET changes anything."""
    secure = "https" in (visit.request.scope["scheme"], visit.request.headers.get("x-forwarded-proto"))
    return {"path": visit.prefix or "/", "httponly": True, "samesite": "lax", "secure": secure}
