"""Steer a consumer, whether or not it is running, and read the log of who has done so.

Each function works on the settings' database unless it is given an `engine`, and commits on connections of its own.
`who` goes into the log, and is by default the operating system's user and host. A consumer may be given by any name
that it has had.
"""

from sqlalchemy import Engine

from outbox.consumers.controls.erasure import erase
from outbox.consumers.controls.erasure.finding import Erasure
from outbox.consumers.controls.pausing import pause, resume
from outbox.consumers.controls.payloads import original_payload, replay_with
from outbox.consumers.controls.removing import Removal, remove
from outbox.consumers.controls.renaming import rename
from outbox.consumers.controls.seeking import seek
from outbox.consumers.controls.survey import SeekPlan
from outbox.consumers.storage import actions, names
from outbox.consumers.storage.actions import Action
from outbox.consumers.storage.operating import opened_store

__all__ = [
    "Action",
    "Erasure",
    "Removal",
    "SeekPlan",
    "erase",
    "history",
    "original_payload",
    "pause",
    "remove",
    "rename",
    "replay_with",
    "resume",
    "seek",
]


def history(name: str | None = None, *, limit: int | None = 100, engine: Engine | None = None) -> list[Action]:
    """What has been done to this consumer, or to anything. The newest comes first."""
    with opened_store(engine) as store, store.statements() as rows:
        return actions.read(rows, name and names.stored_name(rows, name), limit)
