"""Dead letters: by cause, one by one, and the way from a filter through a count to a replay or a discard."""

from datetime import datetime
from typing import cast, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import access, filters
from outbox.console.dashboard.actions import Action, Verb
from outbox.console.dashboard.filters import Filter, Parameters
from outbox.console.dashboard.page_context import PageContext
from outbox.consumers.dead_letters.letters import State
from outbox.errors import OutboxError

SLOWEST_RATE = 0.1  # an action notices a request to stop only between its steps, which a lower rate spaces out


async def letters(context: PageContext) -> Response:
    wanted, after, reads = Filter.of(context.query), filters.text(context.query, "after"), context.site.reads
    causes, total = await context.read(reads.causes, wanted)
    found, following = await context.read(reads.letters, wanted, after) if total or after else ([], None)
    example = None
    if wanted.cause and causes:
        example = await context.read(reads.letter, Filter(cause=wanted.cause, id=(causes[0].example.id,)))
    values = {"causes": causes, "total": total, "letters": found, "after": after, "following": following}
    return await context.page("dead", 200, wanted=wanted, states=get_args(State), example=example, **values)


async def letter(context: PageContext) -> Response:
    wanted = Filter.of(context.query)
    found = await context.read(context.site.reads.letter, wanted) if wanted.id else None
    if not found:
        raise HTTPException(404, "That event is not set aside. If it was, it has been processed or published since.")
    return await context.page("letter", letter=found)


async def confirm(context: PageContext) -> Response:
    verb = _verb(context)
    targets = filters.targets(context.query)
    count, until = await context.read(context.site.reads.count, targets, None, shared=False)
    return await context.page("confirm", verb=verb, targets=targets, count=count, until=until, changed=False)


async def act(context: PageContext) -> Response:
    """It touches only letters that were dead when they were counted, and asks again if those are now more."""
    form = await access.read_signed_form(context.request, context.session)
    verb, targets, rate = _verb(context), filters.targets(context.query), _rate(form)
    confirmed, until = _confirmation(form)
    count, _ = await context.read(context.site.reads.count, targets, until, shared=False)
    if count > confirmed or not count:
        return await context.page("confirm", 409, verb=verb, targets=targets, count=count, until=until, changed=True)
    context.site.actions.start(Action(verb, targets, until, count, rate if verb == "replay" else None, context.who))
    return context.redirect("/actions")


async def actions(context: PageContext) -> Response:
    return await context.page("actions", actions=context.site.actions.latest)


async def stop(context: PageContext) -> Response:
    await access.read_signed_form(context.request, context.session)
    context.site.actions.stop(context.request.path_params["id"], context.who)
    return context.redirect("/actions")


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
