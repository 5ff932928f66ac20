"""The thread that marks the rows that Kafka has confirmed, and frees their room."""

from outbox.db.connection import DatabaseConnection
from outbox.relay.results.sent import mark
from outbox.relay.state import LeadershipState

GATHER_SECONDS = 0.02  # nobody waits for a mark, so under light load a few share one statement
PLENTY = 1000  # rows, which are marked without waiting for more


def run(state: LeadershipState, connection: DatabaseConnection) -> None:
    buffer = state.buffer
    while not state.threads.ended.is_set():
        buffer.wake_marker.clear()
        if not (chunks := buffer.confirmed()):
            buffer.wake_marker.wait(1)
            continue
        if sum(len(chunk.rows) for chunk in chunks) < PLENTY and not buffer.waits_for_marks():
            state.draining.wait(GATHER_SECONDS)
            chunks = buffer.confirmed()
        mark(connection, state.lease, chunks)
        buffer.marked(chunks)
        for chunk in chunks:
            state.progress.marked(chunk)
