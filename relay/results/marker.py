"""The thread that marks the rows that Kafka has confirmed, and frees their room."""

from itertools import chain

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.state import LeadershipState
from outbox.relay.results.sent import mark

GATHER_SECONDS = 0.02  # nobody waits for a mark, so under light load a few share one statement
PLENTY = 1000  # rows, which are marked without waiting for more


def run(state: LeadershipState, connection: DatabaseConnection) -> None:
    buffer = state.buffer
    while not state.threads.ended.is_set():
        state.wake_marker.clear()
        with state.lock:
            is_urgent = sum(len(rows) for _, rows in buffer.acknowledged) >= PLENTY or buffer.waits_for_marks()
        if buffer.acknowledged and not is_urgent:
            state.draining.wait(GATHER_SECONDS)
        with state.lock:
            batches = buffer.acknowledged.copy()  # they stay listed, so that the next leadership can mark them
        if not batches:
            state.wake_marker.wait()
            continue
        mark(connection, list(chain.from_iterable(batch for _, batch in batches)))
        with state.lock:
            del buffer.acknowledged[: len(batches)]
            for topic, batch in batches:
                topic.unload(batch)
            more_to_read = buffer.has_more_to_read()
        for topic, batch in batches:
            state.progress.marked(topic.name, batch)
        if more_to_read:
            state.wake_reader.set()
