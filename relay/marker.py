"""The thread that marks the rows that Kafka has confirmed, and frees their room."""

from itertools import chain

from outbox.relay.link import Link
from outbox.relay.sent import mark
from outbox.relay.shared import Shared

GATHER_SECONDS = 0.02  # nobody waits for a mark, so under light load a few share one statement
PLENTY = 1000


def run(shared: Shared, link: Link) -> None:
    window = shared.window
    while not shared.crew.ended.is_set():
        shared.wake_marker.clear()
        with shared.lock:
            is_urgent = sum(len(rows) for _, rows in window.acknowledged) >= PLENTY or window.waits_for_marks()
        if window.acknowledged and not is_urgent:
            shared.draining.wait(GATHER_SECONDS)
        with shared.lock:
            batches = window.acknowledged.copy()  # they stay listed until marked, for the next term if this one ends
        if not batches:
            shared.wake_marker.wait()
            continue
        mark(link, list(chain.from_iterable(batch for _, batch in batches)))
        with shared.lock:
            del window.acknowledged[: len(batches)]
            for topic, batch in batches:
                topic.unload(batch)
            more_to_read = window.has_more_to_read()
        for topic, batch in batches:
            shared.progress.marked(topic.name, batch)
        if more_to_read:
            shared.wake_reader.set()
