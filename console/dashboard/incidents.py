"""Dismiss an incident: a page that asks, and the form that it sends."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import access
from outbox.console.dashboard.page_context import PageContext

log = logging.getLogger("outbox.dashboard")


async def ask_to_dismiss(context: PageContext) -> Response:
    if not context.session:
        raise HTTPException(403, access.READ_ONLY)
    snapshot = await context.take_snapshot()
    found = next((it for it in snapshot.incidents if it.id == context.request.path_params["id"]), None)
    if not found:
        raise HTTPException(404, "No incident has that id. It may have been repaired or dismissed.")
    return await context.page("dismiss", incident=found)


async def dismiss(context: PageContext) -> Response:
    await access.read_signed_form(context.request, context.session)
    incident_id = context.request.path_params["id"]
    incident = await context.read(context.site.reads.dismiss, incident_id, context.who, shared=False)
    log.warning("%s dismissed incident %s: %a", context.who, incident.id, incident.text)
    context.site.forget_reads()
    return context.redirect("/")
