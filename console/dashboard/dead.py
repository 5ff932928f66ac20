"""Dead letters: by cause, one by one, and the way from a filter through a count to a replay or a discard."""

from datetime import datetime
from typing import cast, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from outbox.console.dashboard import access, filters
from outbox.console.dashboard.filters import Filter, Parameters
from outbox.console.dashboard.jobs import Action, Verb
from outbox.console.dashboard.visit import Visit
from outbox.consumers.dead_letters.letters import State
from outbox.errors import OutboxError

SLOWEST_RATE = 0.1  # a job notices a stop between its steps


async def letters(visit: Visit) -> Response:
    wanted, after, reads = Filter.of(visit.query), filters.text(visit.query, "after"), visit.site.reads
    causes, total = await visit.read(reads.causes, wanted)
    found, following = await visit.read(reads.letters, wanted, after) if total or after else ([], None)
    example = None
    if wanted.cause and causes:
        example = await visit.read(reads.letter, Filter(cause=wanted.cause, id=(causes[0].example.id,)))
    values = {"causes": causes, "total": total, "letters": found, "after": after, "following": following}
    return await visit.page("dead", 200, wanted=wanted, states=get_args(State), example=example, **values)


async def letter(visit: Visit) -> Response:
    wanted = Filter.of(visit.query)
    found = await visit.read(visit.site.reads.letter, wanted) if wanted.id else None
    if not found:
        raise HTTPException(404, "That event is not set aside. If it was, it has been processed or published since.")
    return await visit.page("letter", letter=found)


async def confirm(visit: Visit) -> Response:
    verb = _verb(visit)
    targets = filters.targets(visit.query)
    count, until = await visit.read(visit.site.reads.count, targets, None, shared=False)
    return await visit.page("confirm", verb=verb, targets=targets, count=count, until=until, changed=False)


async def act(visit: Visit) -> Response:
    """It touches only letters that were dead when they were counted, and asks again if those are now more."""
    form = await access.read_signed_form(visit.request, visit.session)
    verb, targets, rate = _verb(visit), filters.targets(visit.query), _rate(form)
    confirmed, until = _confirmation(form)
    count, _ = await visit.read(visit.site.reads.count, targets, until, shared=False)
    if count > confirmed or not count:
        return await visit.page("confirm", 409, verb=verb, targets=targets, count=count, until=until, changed=True)
    visit.site.jobs.start(Action(verb, targets, until, count, rate if verb == "replay" else None, visit.who))
    return visit.redirect("/actions")


async def actions(visit: Visit) -> Response:
    return await visit.page("actions", jobs=visit.site.jobs.latest)


async def stop(visit: Visit) -> Response:
    await access.read_signed_form(visit.request, visit.session)
    visit.site.jobs.stop(visit.request.path_params["id"], visit.who)
    return visit.redirect("/actions")


def _verb(visit: Visit) -> Verb:
    if not visit.session:
        raise HTTPException(403, access.READ_ONLY)
    return cast(Verb, visit.path.rpartition("/")[2])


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
