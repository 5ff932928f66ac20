"""Pause and resume a consumer, or one of its topics: a page that asks, and the form that it sends."""

import asyncio
import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import access, filters
from outbox.console.dashboard.page_context import PageContext
from outbox.consumers import controls
from outbox.monitoring.snapshot import ConsumerState

log = logging.getLogger("outbox.dashboard")


async def ask_to_pause(context: PageContext) -> Response:
    return await context.page("pause", consumer=await _consumer(context))


async def ask_to_resume(context: PageContext) -> Response:
    return await context.page("resume", consumer=await _consumer(context), topic=filters.text(context.query, "topic"))


async def pause(context: PageContext) -> Response:
    """It does not wait for running calls. The overview says "pausing" until they have ended."""
    form = await access.read_signed_form(context.request, context.session)
    name, topic, reason = _name(context), filters.text(form, "topic"), filters.text(form, "reason")
    engine, who = context.site.reads.engine, context.who
    if await asyncio.to_thread(controls.pause, name, topic=topic, reason=reason, wait=0, who=who, engine=engine):
        log.warning("%s paused %a of consumer %a.", who, topic or "every topic", name)
    context.site.forget_reads()
    return context.redirect("/")


async def resume(context: PageContext) -> Response:
    await access.read_signed_form(context.request, context.session)
    name, topic, who = _name(context), filters.text(context.query, "topic"), context.who
    if await asyncio.to_thread(controls.resume, name, topic=topic, who=who, engine=context.site.reads.engine):
        log.warning("%s resumed %a of consumer %a.", who, topic or "every topic", name)
    context.site.forget_reads()
    return context.redirect("/")


def _name(context: PageContext) -> str:
    return filters.text(context.query, "name") or ""


async def _consumer(context: PageContext) -> ConsumerState:
    if not context.session:
        raise HTTPException(403, access.READ_ONLY)
    consumers = (await context.take_snapshot()).consumers
    if not (found := next((it for it in consumers if _name(context) in (it.name, it.present_name)), None)):
        raise HTTPException(404, "No consumer has that name. It may have been removed.")
    return found
