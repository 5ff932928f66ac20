"""The overview, the held keys, the schedules and the processes."""

import re

from starlette.responses import Response

from outbox.console.dashboard import filters
from outbox.console.dashboard.charts import chart
from outbox.console.dashboard.filters import Filter
from outbox.console.dashboard.page_context import PageContext
from outbox.console.status_page import MOST_LISTED
from outbox.errors import OutboxError
from outbox.monitoring.notices import notices
from outbox.timing import span_of

SPANS = ("15 min", "1 h", "6 h", "24 h")
_SPANS = {span_of(name): name for name in SPANS}


async def overview(context: PageContext) -> Response:
    span = span_of(context.query.get("span", SPANS[0]))
    if span not in _SPANS:
        raise OutboxError(f"The span must be one of {', '.join(SPANS)}.")
    snapshot = await context.take_snapshot(wait_for_kafka=True)
    points = await context.read(context.site.reads.history, span)
    times = [it.at for it in points]
    charts = [
        chart("Throughput", times, {"sent": [it.sent for it in points], "processed": [it.processed for it in points]}),
        chart("Backlog age", times, {"oldest": [it.oldest_unsent_seconds for it in points]}, ages=True),
        chart("Failures", times, {"failed": [it.failures for it in points]}),
    ]
    values = {"charts": charts, "span": _SPANS[span], "spans": SPANS, "most_listed": MOST_LISTED}
    return await context.page("overview", 200, notices=notices(snapshot), **values)


async def held_keys(context: PageContext) -> Response:
    wanted, page = Filter.of(context.query), context.query.get("page", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,6}", page):
        raise OutboxError("The page must be a number from 1 up.")
    keys = await context.read(context.site.reads.held_keys, wanted, int(page))
    return await context.page("keys", keys=keys, wanted=wanted, page=int(page), size=context.site.reads.page_rows)


async def schedules(context: PageContext) -> Response:
    await context.take_snapshot()
    name = filters.text(context.query, "name")
    runs = await context.read(context.site.reads.runs, name) if name else []
    return await context.page("schedules", name=name, runs=runs)


async def processes(context: PageContext) -> Response:
    await context.take_snapshot()
    return await context.page("processes")
