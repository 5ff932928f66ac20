"""The thread that loads pending events into the window, and sleeps when there are none."""

import logging
import time

from outbox.relay import holds, pending
from outbox.relay.horizon import Horizon
from outbox.relay.lease import LeaseLost
from outbox.relay.link import Link
from outbox.relay.shared import Shared
from outbox.relay.wake import NAP_SECONDS, Doorbell
from outbox.relay.window import TOPICS_PER_PAGE

log = logging.getLogger("outbox.relay")

SAMPLE_EVERY = 0.05  # reading pg_locks briefly locks every backend's own table of locks
RELEASE_EVERY = 0.5
RESCAN_EVERY = 30.0  # finds rows that came without a new stamp, as in a restore into a live database
AWAKE_FOR = 0.02  # after the last commit seen
FASTEST_POLL, SLOWEST_POLL = 0.002, 0.05


class Reader:
    def __init__(self, shared: Shared, link: Link, doorbell: Doorbell) -> None:
        self._shared, self._link, self._doorbell = shared, link, doorbell
        self._horizon = Horizon()
        self._last_stamp = 0
        self._sampled_at = self._released_at = float("-inf")
        self._rescanned_at = self._active_at = time.monotonic()

    def run(self) -> None:
        shared = self._shared
        self._sample()
        while not (shared.draining.is_set() or shared.crew.ended.is_set()):
            shared.wake_reader.clear()
            asleep = self._idle_for() > AWAKE_FOR and self._fall_asleep()
            if not self._read():
                poll = min(max(self._idle_for() / 10, FASTEST_POLL), SLOWEST_POLL)
                shared.wake_reader.wait(NAP_SECONDS if asleep and self._idle_for() > AWAKE_FOR else poll)

    def _idle_for(self) -> float:
        return time.monotonic() - self._active_at

    def _fall_asleep(self) -> bool:
        """Ask writers to ring. One that is committing may have missed the request, and the next read may miss it."""
        return self._doorbell.arm(self._link) and not self._sample()

    def _sample(self) -> frozenset[str]:
        last_stamp, committing = pending.sample(self._link)
        self._horizon.observe(last_stamp, committing)
        self._sampled_at = time.monotonic()
        return committing

    def _read(self) -> bool:
        """One pass. Returns whether there may be more to read at once."""
        shared, window = self._shared, self._shared.window
        self._hold_refused()
        self._release_held()
        self._discover()
        with shared.lock:
            requests = window.plan(time.monotonic())
        pages = pending.pages(self._link, requests) if requests else []
        if any(pages):
            self._doorbell.armed = False
            shared.lease.confirm(self._link)
            self._active_at = time.monotonic()
        elif self._doorbell.armed and self._idle_for() < AWAKE_FOR:
            self._doorbell.disarm(self._link)
        with shared.lock:
            for request, rows in zip(requests, pages, strict=True):
                window.receive(request, rows)
            unfinished = any(request.topic.cursor is not None for request in requests)
        if any(pages):
            shared.wake_publisher.set()
        if unsendable := [row for rows in pages for row in rows if row.hold]:
            holds.hold(self._link, shared.lease, unsendable)
        return unfinished or len(requests) == TOPICS_PER_PAGE

    def _discover(self) -> None:
        now, window = time.monotonic(), self._shared.window
        if self._last_stamp > self._horizon.settled and now - self._sampled_at > SAMPLE_EVERY:
            self._sample()
        above = window.floor
        if now - self._rescanned_at > RESCAN_EVERY:
            above, self._rescanned_at = 0, now
        names, last_stamp = pending.topics(self._link, above)
        if last_stamp < window.floor:  # the sequence was set back, so this is not the database that we have read
            raise LeaseLost
        if last_stamp != self._last_stamp:
            self._last_stamp, self._active_at = last_stamp, now
        with self._shared.lock:
            window.discovered(names, above=above, settled=self._horizon.settled)

    def _hold_refused(self) -> None:
        shared = self._shared
        with shared.lock:
            refused, shared.window.refused = shared.window.refused, []
        if not refused:
            return
        holds.hold(self._link, shared.lease, [each.row for each in refused], [each[2:] for each in refused])
        shared.progress.refused += len(refused)
        for topic, row, _, error in refused:
            log.error("Event %s of topic %r is a dead letter, and holds its key: %s", row.id, topic.name, error)
        with shared.lock:
            for topic in {each.topic for each in refused}:
                topic.abandon([each.row for each in refused if each.topic is topic])

    def _release_held(self) -> None:
        if time.monotonic() - self._released_at < RELEASE_EVERY:
            return
        self._released_at = time.monotonic()
        if holds.any_due(self._link):
            released = holds.release(self._link, self._shared.lease)
            with self._shared.lock:
                for name, stamp in released.items():
                    self._shared.window.topic(name).rewind(stamp)
