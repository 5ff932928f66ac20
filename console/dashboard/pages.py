"""The pages that only show things."""

import re
from datetime import UTC, datetime, timedelta
from uuid import UUID

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import filters
from outbox.console.dashboard.charts import chart
from outbox.console.dashboard.filters import Filter
from outbox.console.dashboard.page_context import PageContext
from outbox.console.status_page import MOST_LISTED
from outbox.console.timeline import timeline
from outbox.errors import OutboxError

SPANS = {"15m": timedelta(minutes=15), "1h": timedelta(hours=1), "6h": timedelta(hours=6), "24h": timedelta(days=1)}


async def overview(context: PageContext) -> Response:
    span = context.query.get("span", "15m")
    if span not in SPANS:
        raise OutboxError(f"The span must be one of {', '.join(SPANS)}.")
    await context.take_snapshot()
    points = await context.read(context.site.reads.history, SPANS[span])
    times = [it.at for it in points]
    charts = [
        chart("Throughput", times, {"sent": [it.sent for it in points], "processed": [it.processed for it in points]}),
        chart("Backlog age", times, {"oldest": [it.oldest_unsent_seconds for it in points]}, ages=True),
        chart("Failures", times, {"failed": [it.failures for it in points]}),
    ]
    return await context.page("overview", charts=charts, span=span, spans=SPANS, most_listed=MOST_LISTED)


async def held_keys(context: PageContext) -> Response:
    wanted, page = Filter.of(context.query), context.query.get("page", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,6}", page):
        raise OutboxError("The page must be a number from 1 up.")
    keys = await context.read(context.site.reads.held_keys, wanted, int(page))
    return await context.page("keys", keys=keys, wanted=wanted, page=int(page), size=context.site.reads.page_rows)


async def events(context: PageContext) -> Response:
    """One box takes both ids and keys. A key can be a UUID too, so text is an id only if an event has it."""
    asked, topic, before = context.query.get("q", ""), filters.text(context.query, "topic"), context.query.get("before")
    reads, as_id, start = context.site.reads, _uuid(asked), _uuid(before or "")
    if before and not start:
        raise OutboxError("That is not a place in the list. Start again from the newest events.")
    known = await context.read(reads.event, as_id) if as_id else None
    if known:
        return context.redirect(f"/events/{as_id}")
    foreign = await context.read(reads.letter, Filter(id=(asked.strip(),))) if asked else None
    key = asked or context.query.get("key") or None
    found = await context.read(reads.events, key.encode() if key else None, topic, start)
    return await context.page("events", events=found, key=key, topic=topic, before=before, foreign=foreign)


async def event(context: PageContext) -> Response:
    event_id = _uuid(context.request.path_params["id"])
    found = await context.read(context.site.reads.event, event_id) if event_id else None
    if not found:
        raise HTTPException(404, "No event here has that id. It may have been pruned, or come from another producer.")
    status, content = found
    return await context.page("event", event=status, content=content, timeline=timeline(status), now=datetime.now(UTC))


async def schedules(context: PageContext) -> Response:
    await context.take_snapshot()
    name = filters.text(context.query, "name")
    runs = await context.read(context.site.reads.runs, name) if name else []
    return await context.page("schedules", name=name, runs=runs)


async def processes(context: PageContext) -> Response:
    await context.take_snapshot()
    return await context.page("processes")


def _uuid(text: str) -> UUID | None:
    try:
        return UUID(text.strip())
    except ValueError:
        return None
