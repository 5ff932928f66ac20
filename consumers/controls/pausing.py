"""Pause and resume. A pause is a row that every process looks for once a second, and names in its heartbeat once it
has no call left running for it.
"""

import time

from sqlalchemy import Engine

from outbox.consumers.controls import target
from outbox.consumers.storage import actions
from outbox.consumers.storage.operating import opened_store
from outbox.consumers.storage.store import Store
from outbox.errors import OutboxError

WAIT_SECONDS = 90.0  # longer than a handler's default timeout
LOOK_EVERY = 0.1
LONGEST_REASON = 500

_PAUSE = """
INSERT INTO {schema}.pauses (consumer, topic, who, reason) VALUES (%(consumer)s, %(topic)s, %(who)s, %(reason)s)"""
_PAUSES = "SELECT topic, id::text FROM {schema}.pauses WHERE consumer = %(consumer)s AND NOT is_for_seek"
_RESUME = """
DELETE FROM {schema}.pauses
WHERE consumer = %(consumer)s AND NOT is_for_seek AND (%(topic)s::text IS NULL OR topic = %(topic)s) RETURNING topic"""
_SPLIT = """
WITH whole AS (DELETE FROM {schema}.pauses WHERE consumer = %(consumer)s AND topic = '' RETURNING *)
INSERT INTO {schema}.pauses (consumer, topic, paused_at, who, reason)
SELECT consumer, other, paused_at, who, reason FROM whole, unnest(%(others)s::text[]) AS other ON CONFLICT DO NOTHING"""


def pause(
    name: str,
    *,
    topic: str | None = None,
    reason: str | None = None,
    wait: float = WAIT_SECONDS,
    who: str | None = None,
    engine: Engine | None = None,
) -> bool:
    """Start no more events of the consumer, or of one of its topics, until `resume`. Returns False if it was paused.

    It returns once the calls that were running have ended. If that takes over `wait` seconds it raises, and the pause
    stays. With `wait=0` it returns at once.
    """
    with opened_store(engine) as store:
        with store.statements() as rows:
            it = target.find(rows, name)
            it.require_current_release()
            if topic is not None:
                it.require_topic(topic)
            if is_new := (topic or "") not in dict(rows(_PAUSES, consumer=it.stored)):
                reason = store.text(reason, LONGEST_REASON) if reason else None
                rows(_PAUSE, consumer=it.stored, topic=topic or "", who=actions.author(who), reason=reason)
                actions.record(rows, "pause", who=who, consumer=it.stored, topic=topic, reason=reason)
            pause_id = dict(rows(_PAUSES, consumer=it.stored))[topic or ""]
        if wait and (busy := wait_until_obeyed(store, it.stored, pause_id, wait)):
            raise OutboxError(
                f"The pause is stored, but process {busy} has not stopped for it within {wait:g} s. "
                "A call may still be running. Pause again to go on waiting."
            )
    return is_new


def resume(name: str, *, topic: str | None = None, who: str | None = None, engine: Engine | None = None) -> bool:
    """Let one topic go on while any others stay paused, or end all pauses. Returns False if there was none."""
    with opened_store(engine) as store, store.statements() as rows:
        it = target.find(rows, name)
        paused = dict(rows(_PAUSES, consumer=it.stored))
        if topic is not None and topic not in paused.keys() - {""}:  # a pause can outlast the topic's last handler
            it.require_topic(topic)
        has_changed = bool(rows(_RESUME, consumer=it.stored, topic=topic))
        if topic is not None and "" in paused:
            rows(_SPLIT, consumer=it.stored, others=[each for each in it.topics if each != topic])
            has_changed = True
        if has_changed:
            actions.record(rows, "resume", who=who, consumer=it.stored, topic=topic)
    return has_changed


def wait_until_obeyed(store: Store, consumer: str, pause_id: str, seconds: float) -> str | None:
    """Returns the name of a live process that has not stopped for the pause in that time, if there is one."""
    deadline = time.monotonic() + seconds
    while True:
        busy = [it.name for it in target.live_processes(store.rows, consumer) if pause_id not in (it.obeyed or ())]
        if not busy or time.monotonic() >= deadline:
            return busy[0] if busy else None
        time.sleep(LOOK_EVERY)
