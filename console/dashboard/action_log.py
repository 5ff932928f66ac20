"""The database's log of who did what, from any process or command, as the Actions page lists it."""

from dataclasses import replace
from itertools import groupby

from outbox.consumers.storage import actions
from outbox.db.database import Rows

ROWS_READ = 1000


def latest(rows: Rows, entries: int) -> list[actions.Action]:
    """Consecutive replays, or discards, by one author for one consumer are shown as one entry, with their total."""
    found = actions.read(rows, None, ROWS_READ)
    listed = []
    for _, group in groupby(found, _run_of):
        first, *rest = group
        details = {name: value for name, value in first.details.items() if name != "ids"}
        if rest:
            letters = sum(it.details["letters"] for it in (first, *rest))
            details["letters"] = f"{letters} or more" if len(found) == ROWS_READ and rest[-1] is found[-1] else letters
        listed.append(replace(first, details=details))
    return listed[:entries]


def _run_of(it: actions.Action) -> object:
    changed_letters = it.details.keys() == {"letters", "ids"}
    return (it.who, it.action, it.consumer) if changed_letters else object()
