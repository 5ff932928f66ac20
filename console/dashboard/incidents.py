"""Dismiss an incident: a page that asks, and the form that it sends."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import access
from outbox.console.dashboard.visit import Visit

log = logging.getLogger("outbox.dashboard")


async def ask_to_dismiss(visit: Visit) -> Response:
    if not visit.session:
        raise HTTPException(403, access.READ_ONLY)
    snapshot = await visit.take_snapshot()
    found = next((it for it in snapshot.incidents if it.id == visit.request.path_params["id"]), None)
    if not found:
        raise HTTPException(404, "No incident has that id. It may have been repaired or dismissed.")
    return await visit.page("dismiss", incident=found)


async def dismiss(visit: Visit) -> Response:
    """The row is deleted, so the log is the only lasting record. As for a replay, it is written at WARNING."""
    await access.read_signed_form(visit.request, visit.session)
    incident = await visit.read(visit.site.reads.dismiss, visit.request.path_params["id"], shared=False)
    log.warning("%s dismissed incident %s: %a", visit.who, incident.id, incident.text)
    visit.site.cache.clear()
    return visit.redirect("/")
