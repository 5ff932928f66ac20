"""The routes, the checks that come before every one of them, and the page for each kind of failure."""

import asyncio
import logging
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

from outbox.console.dashboard import access, dead, events, incidents, pages, pauses
from outbox.console.dashboard.actions import ActionRunner
from outbox.console.dashboard.cache import Cache
from outbox.console.dashboard.page_context import FOLDER, PageContext, Site
from outbox.console.dashboard.reads import DashboardTuning, Reads
from outbox.db import database
from outbox.errors import ConfigurationError, OutboxError, SchemaError, sqlstate
from outbox.settings import Settings

log = logging.getLogger("outbox.dashboard")

View = Callable[[PageContext], Awaitable[Response]]

_CANCELLED = "57014"
_KAFKA_REST = 4.0  # short, because a slow answer from Kafka is mostly a wait, and no load
_NOT_LOCAL = (
    "Without a token the outbox dashboard answers only direct requests to localhost. Set OUTBOX_DASHBOARD_TOKEN.\n"
)


def build(settings: Settings, *, app_checks_access: bool, tuning: DashboardTuning | None = None) -> Starlette:
    tuning = tuning or DashboardTuning()
    authenticator = access.Authenticator(settings.dashboard_token) if settings.dashboard_token else None
    reads, cache = Reads(settings, tuning), Cache(tuning.fresh_seconds)
    kafka_cache = Cache(tuning.lags_fresh_seconds, longest_rest=_KAFKA_REST)
    site = Site(settings.schema, authenticator, reads, cache, kafka_cache, ActionRunner(reads.engine, cache.clear))

    def route(path: str, view: View, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            return await _answer(PageContext(site, request), view)

        return Route(path, endpoint, methods=[method], name=f"outbox.{view.__name__}")

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(site.actions.close)
        cache.close()
        kafka_cache.close()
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
        route("/consumers/pause", pauses.ask_to_pause),
        route("/consumers/pause", pauses.pause, "POST"),
        route("/consumers/resume", pauses.ask_to_resume),
        route("/consumers/resume", pauses.resume, "POST"),
        route("/keys", pages.held_keys),
        route("/events", events.events),
        route("/events/{id}", events.event),
        route("/schedules", pages.schedules),
        route("/processes", pages.processes),
        route("/login", _sign_in, "POST"),
        route("/logout", _sign_out, "POST"),
        Mount("/static", StaticFiles(directory=FOLDER / "static")),
        route("/{rest:path}", _unknown),
    ]
    middleware = Middleware(_AccessMiddleware, local_only=not (authenticator or app_checks_access))
    return Starlette(routes=routes, middleware=[middleware], lifespan=lifespan)


class _AccessMiddleware:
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


async def _answer(context: PageContext, view: View) -> Response:
    if context.site.authenticator and not context.session and view is not _sign_in:
        return context.render("login", 401, wrong=False, then=context.here)
    try:
        return await view(context)
    except Exception as error:
        status, title, message = _explain(error)
        context.snapshot = None
        return context.render("error", status, title=title, message=message, transient=status == 503)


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


async def _sign_in(context: PageContext) -> Response:
    if not (authenticator := context.site.authenticator):
        raise HTTPException(403, access.READ_ONLY)
    form, address = await access.read_form(context.request), access.address(context.request)
    name, then = str(form.get("name", "")).strip(), str(form.get("then", ""))
    if not authenticator.is_token(str(form.get("token", "")).strip()):
        log.warning("Somebody at %s gave a wrong token.", address)
        await asyncio.sleep(0.5)
        return context.render("login", 401, wrong=True, then=then)
    response = context.redirect(context.our_page(then, "/"))
    response.set_cookie(access.COOKIE, authenticator.new_cookie(name), access.SESSION_SECONDS, **_cookie_scope(context))
    return response


async def _sign_out(context: PageContext) -> Response:
    await access.read_signed_form(context.request, context.session)
    response = context.redirect("/")
    response.delete_cookie(access.COOKIE, **_cookie_scope(context))
    return response


async def _unknown(context: PageContext) -> Response:
    if context.path == "/login":
        return context.redirect("/")
    raise HTTPException(404, "There is no such page.")


def _cookie_scope(context: PageContext) -> dict[str, Any]:
    """SameSite=Lax sends the cookie when a link in an alert is followed. That is safe, as no GET changes anything."""
    secure = "https" in (context.request.scope["scheme"], context.request.headers.get("x-forwarded-proto"))
    return {"path": context.prefix or "/", "httponly": True, "samesite": "lax", "secure": secure}
