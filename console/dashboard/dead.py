"""Dead letters: by cause, one by one, and the way from a filter through a count to a replay or a discard."""

import asyncio
from dataclasses import replace
from datetime import datetime
from typing import cast, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console import timeline
from outbox.console.dashboard import access, filters
from outbox.console.dashboard.actions import Action, Verb
from outbox.console.dashboard.filters import Filter, Parameters
from outbox.console.dashboard.page_context import PageContext
from outbox.consumers.dead_letters.letters import State
from outbox.errors import OutboxError

SLOWEST_RATE = 0.1


async def letters(context: PageContext) -> Response:
    wanted, after, reads = _filter(context), filters.text(context.query, "after"), context.site.reads
    causes, total = await context.read(reads.causes, wanted)
    found, following = await context.read(reads.letters, wanted, after) if total or after else ([], None)
    example = None
    if wanted.cause and causes:
        example = await context.read(reads.letter, Filter(cause=wanted.cause, id=(causes[0].example.stored_id,)))
    values = {"causes": causes, "total": total, "letters": found, "after": after, "following": following}
    return await context.page("dead", 200, wanted=wanted, states=get_args(State), example=example, **values)


async def letter(context: PageContext) -> Response:
    wanted = _filter(context)
    found = await context.read(context.site.reads.letter, wanted) if wanted.id else None
    if not found:
        raise HTTPException(404, "That event is not set aside. If it was, it has been processed or published since.")
    attempts, blocker = await context.read(context.site.reads.past_of_letter, found.consumer, found.stored_id)
    failures = [(it.failed_at, what) for it, what in timeline.failures(attempts)]
    return await context.page("letter", letter=found, failures=failures, blocker=blocker)


async def confirm(context: PageContext) -> Response:
    return await _ask(context, _verb(context), [])


async def act(context: PageContext) -> Response:
    """It touches only letters that were dead when they were counted, and asks again if those are now more.

    The list's own form comes here too, to be asked, because many ticks would not fit in an address.
    """
    form = await access.read_signed_form(context.request, context.session)
    verb, ticks, runner = _verb(context), list(map(str, form.getlist("tick"))), context.site.actions
    if "ask" in form:
        return await _ask(context, verb, ticks)
    targets, rate, (confirmed, until) = _targets(context, ticks), _rate(form), _confirmation(form)
    count, _ = await context.read(context.site.reads.count, targets, until, shared=False)
    if not runner.has_started(verb, targets, until):  # after the count, during which a second click may have come
        if count > confirmed or not count:
            return await _ask(context, verb, ticks, until)
        runner.start(Action(verb, targets, until, count, rate if verb == "replay" else None, context.who))
    return context.redirect("/actions")


async def actions(context: PageContext) -> Response:
    latest, reads = context.site.actions.latest, context.site.reads
    replays = tuple(it for it in latest if it.verb == "replay")
    fates = await context.read(reads.fates, replays) if replays else {}
    return await context.page("actions", actions=latest, fates=fates, log=await context.read(reads.log))


async def stop(context: PageContext) -> Response:
    await access.read_signed_form(context.request, context.session)
    await asyncio.to_thread(context.site.actions.stop, context.request.path_params["id"], context.who)
    return context.redirect("/actions")


async def _ask(context: PageContext, verb: Verb, ticks: list[str], confirmed_at: datetime | None = None) -> Response:
    """With `confirmed_at`, it asks again, because the letters are no longer those that were confirmed then."""
    targets, reads = _targets(context, ticks), context.site.reads
    count, until = await context.read(reads.count, targets, confirmed_at, shared=False)
    causes = await context.read(reads.causes_of_action, targets, until, shared=False) if count else []
    back = context.our_page(context.query.get("back"), "/dead")
    values = {"verb": verb, "targets": targets, "ticks": ticks, "count": count, "until": until, "causes": causes}
    return await context.page("confirm", 409 if confirmed_at else 200, back=back, changed=bool(confirmed_at), **values)


def _filter(context: PageContext) -> Filter:
    wanted = Filter.of(context.query)
    if not wanted.replay:
        return wanted
    if not (action := context.site.actions.find(wanted.replay)):
        raise HTTPException(404, "This process no longer remembers that replay. Its letters are in the full list.")
    ids = (each for owner, ids in action.ids_by_owner().items() if wanted.owner in (None, owner) for each in ids)
    return replace(wanted, replayed=tuple(ids))


def _targets(context: PageContext, ticks: list[str]) -> tuple[Filter, ...]:
    """What an action is for: the ticked letters, or else all that the filter matches."""
    return filters.of_ticks(ticks) if "ticked" in context.query else (replace(_filter(context), state="dead"),)


def _verb(context: PageContext) -> Verb:
    if not context.session:
        raise HTTPException(403, access.READ_ONLY)
    return cast(Verb, context.path.rpartition("/")[2])


def _confirmation(form: Parameters) -> tuple[int, datetime]:
    try:
        return int(form["count"]), datetime.fromisoformat(form["until"])
    except (KeyError, ValueError):
        raise OutboxError("The action has not been confirmed. Start it from the list of dead letters.") from None


def _rate(form: Parameters) -> float | None:
    given = filters.text(form, "rate")
    try:
        if given is None or SLOWEST_RATE <= float(given) <= 1e6:
            return float(given) if given else None
    except ValueError:
        pass
    raise OutboxError(f"The rate must be from {SLOWEST_RATE} to 1,000,000 events a second, or empty for no limit.")
