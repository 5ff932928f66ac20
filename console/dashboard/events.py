"""The list of events, and one event's page."""

from datetime import UTC, datetime

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import filters
from outbox.console.dashboard.event_search import LISTINGS, EventQuery
from outbox.console.dashboard.filters import Filter
from outbox.console.dashboard.page_context import PageContext
from outbox.console.timeline import remarks, timeline
from outbox.errors import OutboxError
from outbox.monitoring.trace import as_uuid


async def events(context: PageContext) -> Response:
    """One box takes both ids and keys. A key can be a UUID too, so text is an id only if an event has it."""
    given, reads = context.query, context.site.reads
    typed, state = given.get("q", ""), given.get("state") or "all"
    if state not in LISTINGS:
        raise OutboxError(f"The state must be one of {', '.join(LISTINGS)}.")
    as_id = as_uuid(typed)
    known = await context.read(reads.event, as_id) if as_id else None
    if known:
        return context.redirect(f"/events/{as_id}")
    narrowed = Filter.of(given)
    text = typed if typed.strip() else narrowed.key
    wanted = EventQuery(state, text, narrowed.key_digest, narrowed.topic, filters.text(given, "start"))
    found, traces = await context.read(reads.events, wanted)
    set_aside = await context.read(reads.letter_named, typed.strip()) if typed.strip() and not traces else None
    query = {"state": given.get("state"), "q": text, "key_sha256": narrowed.key_sha256, "topic": wanted.topic}
    values = {"wanted": wanted, "query": query, "found": found, "traces": traces, "set_aside": set_aside}
    return await context.page("events", 200, listings=LISTINGS, **values)


async def event(context: PageContext) -> Response:
    event_id = as_uuid(context.request.path_params["id"])
    found = await context.read(context.site.reads.event, event_id) if event_id else None
    if not found:
        raise HTTPException(404, "No event here has that id. It may have been pruned, or come from another producer.")
    trace, content = found
    values = {"trace": trace, "content": content, "timeline": timeline(trace), "remarks": remarks(trace)}
    return await context.page("event", 200, now=datetime.now(UTC), **values)
