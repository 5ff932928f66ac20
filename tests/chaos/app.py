"""The consumer under trial. Each event says how its handler is to behave, and each effect is a row in `effects`."""

import os
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import create_engine, make_url, text

from outbox.consumers import Consumer, Event, PermanentError, RetryLater, RetryPolicy
from tests.chaos.system import GROUP

FLAGS = Path(os.environ["CHAOS_FLAGS"])
OPTIONS = {"retry": RetryPolicy(initial=0.05, maximum=1), "timeout": 5}

# Only the external call has an idempotency key, so nothing here can hide a second database effect.
EFFECTS = text("""
INSERT INTO effects (event_id, topic, kafka_partition, kafka_offset, pid, idempotency_key)
SELECT id, :topic, part, place, :pid, :idempotency_key
FROM unnest(CAST(:ids AS uuid[]), CAST(:parts AS int[]), CAST(:places AS bigint[])) AS given (id, part, place)
ON CONFLICT (idempotency_key) WHERE idempotency_key IS NOT NULL DO NOTHING""")

consumer = Consumer(GROUP)
provider = create_engine(
    make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT"
)


@dataclass
class Work:
    behaviour: str
    release: int


@consumer.handler("single", **OPTIONS)
def single(event: Event[Work], session):
    write_effects(session, [event])
    fail_as_asked([event])


@consumer.batch("bulk", **OPTIONS)
def bulk(events: list[Event[Work]], session):
    write_effects(session, events)
    fail_as_asked(events)


@consumer.external("calls", concurrency=8, **OPTIONS)
def call(event: Event[Work]):
    fail_as_asked([event])
    with provider.connect() as connection:
        write_effects(connection, [event], event.idempotency_key)


def write_effects(target, events, idempotency_key=None):
    values = {"topic": events[0].topic, "pid": os.getpid(), "idempotency_key": idempotency_key}
    values["ids"], values["parts"], values["places"] = map(
        list, zip(*((event.id, event.partition, event.offset) for event in events), strict=True)
    )
    target.execute(EFFECTS, values)


def fail_as_asked(events):
    if (FLAGS / "outage").exists():
        raise ConnectionError("The dependency is down.")
    for event in events:
        behaviour = event.data.behaviour
        if behaviour == "flaky" and event.attempt == 1:
            raise TimeoutError("The first attempt fails.")
        if behaviour == "postponed" and not (FLAGS / f"postponed-{event.id}").exists():
            (FLAGS / f"postponed-{event.id}").touch()
            raise RetryLater(0.3)
        if behaviour == "bug" and not (FLAGS / f"fixed-{event.data.release}").exists():
            raise ValueError("It fails until the next release.")
        if behaviour == "permanent":
            raise PermanentError("It always fails.")
