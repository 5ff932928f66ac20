"""Replay a consumer's dead letters: the command, and then a `@batch` handler from its first call to its last."""

import time
import uuid
from collections.abc import Iterator

from benchmarks import consuming, events, textbook
from benchmarks.case import Case, Figures
from benchmarks.stage import Stage, python, settle
from outbox import wire
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.settings import Settings

LETTERS, PER_TRANSACTION = 100_000, 5000

KILL = """
UPDATE {schema}.parked SET state = 'dead', attempts = 8, error_class = 'ConnectionError', error = 'refused'
WHERE lane = ANY (%(lanes)s::bigint[]) AND state = 'waiting'"""


def replay(stage: Stage) -> Iterator[Figures]:
    count, topic = stage.scaled(LETTERS), stage.topics.create()
    for _ in range(stage.runs):
        with stage.database() as settings:
            _bury(settings, topic, count)
            started = time.monotonic()
            python(settings, "outbox", "dead", "replay", "--all")
            command = time.monotonic() - started
            handling = consuming.handle(settings, "batch", topic, count)
        yield {"ours": (command + handling) * 1000, "command": command * 1000, "handling": handling * 1000}


def _bury(settings: Settings, topic: str, count: int) -> None:
    """Each letter holds a key of its own. Parking them directly is far quicker than failing them one by one."""
    with textbook.connected(settings) as engine:
        store = Store(engine, settings)
        parking = ParkedEvents(store, engine.url.database)  # the contenders' name for themselves
        for first in range(0, count, PER_TRANSACTION):
            letters = [_letter(topic, number) for number in range(first, min(first + PER_TRANSACTION, count))]
            lanes = [letter.lane for letter in letters]
            parking.park(letters)
            with parking.changing(lanes) as connection:
                store.run(connection, KILL, lanes=lanes)
    settle(settings)


def _letter(topic: str, number: int) -> Envelope:
    headers = {wire.ID: str(uuid.uuid4()).encode(), wire.SOURCE: b"outbox"}
    return Envelope(topic, 0, number, b"key-%d" % number, int(time.time() * 1000), headers, events.payload(number, 700))


EXTRAS = {"replay": Case("Replay and handle 100,000 dead letters", "", "ms", replay)}
