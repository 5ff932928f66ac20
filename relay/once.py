"""Run a relay until the events that were committed before it started have left the pending table."""

import time
from collections.abc import Callable

from outbox import migrations
from outbox.errors import OutboxError
from outbox.lifecycle import Crew
from outbox.relay import holds, pending
from outbox.relay.link import Link
from outbox.relay.service import Relay

POLL_SECONDS = 0.05


def drain(relay: Relay, *, patience: float, show: Callable[[int, int], object]) -> None:
    """`show` is given the events sent so far and the backlog's size. Raises after `patience` seconds of no progress.

    If another relay is active, this waits for that one to do the work.
    """
    crew = Crew()

    def watch() -> None:
        try:
            with Link(relay.settings) as link:
                _watch(link, relay, crew, patience, show)
        finally:
            relay.stop()

    watcher = crew.start("once", watch)
    try:
        relay.run()
    finally:
        interrupted = watcher.is_alive()
        watcher.join(1)
    if crew.error:
        raise crew.error
    if interrupted and watcher.is_alive():
        crew.ended.set()
        raise OutboxError("Stopped before the backlog was drained. The rest is still pending.")


def _watch(link: Link, relay: Relay, crew: Crew, patience: float, show: Callable[[int, int], object]) -> None:
    migrations.check(link.scalar, relay.settings)
    last = pending.last_stamp(link)
    total = pending.count(link, last) + relay.progress.sent
    low, state, moved_at = 0, None, time.monotonic()
    while not crew.ended.is_set():
        # Starting from the last answer avoids the dead index entries below it. Replays can land there, though.
        oldest = pending.oldest(link, low, last)
        if oldest is None and not holds.any_due(link) and pending.oldest(link, 0, last) is None:
            return
        low = oldest or 0
        show(min(relay.progress.sent, total), total)
        if state != (oldest, relay.progress.sent):
            state, moved_at = (oldest, relay.progress.sent), time.monotonic()
        elif time.monotonic() - moved_at > patience:
            why = relay.progress.trouble or "the active relay is another process, so see its log"
            raise OutboxError(f"{pending.count(link, last):,} events are still pending after {patience:g} s: {why}.")
        crew.ended.wait(POLL_SECONDS)
