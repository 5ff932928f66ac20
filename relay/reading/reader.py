"""The thread that loads pending events into the buffer, and sleeps when there are none.

Each pass discovers which topics have new rows, asks the buffer what it has room for, and reads that as one page. The
reader's positions are all stamps. From the lowest to the highest:

    ──────┬────────────┬────────────────────┬────────────────────┬──────────────┬──────► stamps
       _on_disk  buffer.watermark   _watermark.value        _last_stamp   the sequence
          │            │                    │                    │              └ drawn by writers as they commit
          │            │                    │                    └ the last one seen. `read_up_to`: no page goes higher
          │            │                    └ no more events can appear up to here. Above it, commits may be under way
          │            └ that value at the last discovery. The topics of all pending rows up to here are known
          └ that value when a page last waited for the disk. Pages of rows up to here need not wait again

Each topic also has a `cursor`, above which its next page starts. No page starts above `buffer.watermark`, because a
lower stamp can still appear above that. Rows above the watermark are published all the same, and later pages leave
them out by id. A cursor moves back whenever rows have to be read again.

Between pages this thread also moves events into and out of the held table, so that no page sees such a move half done.
"""

import logging

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.buffer import TOPICS_PER_PAGE
from outbox.relay.buffer.state import LeadershipState
from outbox.relay.lease import LeaseLost
from outbox.relay.reading import pending
from outbox.relay.reading.listener import Listener
from outbox.relay.reading.watermark import Watermark
from outbox.relay.results import holds

log = logging.getLogger("outbox.relay")

RELEASE_EVERY = 0.5  # between looks for keys whose dead letter has been replayed or discarded
DISCOVER_EVERY = 0.02  # how long pages may follow each other without a look for other topics
FASTEST_POLL, SLOWEST_POLL = 0.001, 0.05  # faster polls take time from busy writers


class Reader:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection, listener: Listener) -> None:
        self._state, self._connection, self._listener = state, connection, listener
        self._tuning, self._clock = state.tuning, state.tuning.clock
        self._watermark = Watermark()
        self._last_stamp = 0
        self._on_disk = 0
        self._unfinished = False  # the last pass left rows unread
        self._discovered_at = self._sampled_at = self._released_at = float("-inf")
        self._active_at = self._clock()

    def run(self) -> None:
        state = self._state
        state.lease.read_origin(self._connection)  # not on the lease's thread, since it can wait for a replica
        state.buffer.highest = pending.read_up_to(self._connection)
        self._sample(pending.last_stamp(self._connection))
        while not (state.draining.is_set() or state.threads.ended.is_set()):
            state.progress.liveness.beat()
            state.wake_reader.clear()
            with state.lock:
                is_ahead = state.buffer.is_ahead()
            if is_ahead:
                state.wake_reader.wait(SLOWEST_POLL)
            elif not self._read():
                state.wake_reader.wait(self._rest())

    def _rest(self) -> float:
        idle = self._clock() - self._active_at
        if idle > self._tuning.awake_for and self._fall_asleep():
            return self._tuning.longest_sleep
        return min(max(idle / 10, FASTEST_POLL), SLOWEST_POLL)

    def _fall_asleep(self) -> bool:
        """A commit that is under way will not notify, so we may sleep only once the watermark has passed them all."""
        watermark = self._state.buffer.watermark
        return watermark == self._last_stamp and self._listener.arm(self._connection, watermark)

    def _is_time_to_sample(self) -> bool:
        """At intervals, and also once when traffic stops: we cannot sleep until the watermark has caught up."""
        now, quiet_from = self._clock(), self._active_at + self._tuning.awake_for
        return now - self._sampled_at > self._tuning.sample_every or self._sampled_at < quiet_from < now

    def _sample(self, last_stamp: int) -> None:
        self._watermark.observe(last_stamp, pending.committing(self._connection))
        self._sampled_at = self._clock()

    def _read(self) -> bool:
        """One pass. Returns whether there may be more to read at once."""
        state, buffer = self._state, self._state.buffer
        self._store_refused()
        self._store_expired()
        self._check_cancellations()
        watermark = buffer.watermark
        if not self._unfinished or self._clock() - self._discovered_at > DISCOVER_EVERY:
            self._discover()
        with state.lock:
            buffer.has_long_pages = self._connection.is_slower_than(self._tuning.slow_query)
            requests = buffer.plan(self._clock())
        pages = pending.pages(self._connection, state.lease, requests, self._on_disk, self._clock) if requests else []
        if any(pages):
            self._active_at = self._clock()
        if any(rows and rows[-1].stamp > self._on_disk for rows in pages):
            # The page has waited for the disk, by the same write that tells writers to stop notifying.
            self._on_disk, self._listener.armed = buffer.watermark, False
        elif self._listener.armed and self._last_stamp > buffer.watermark:
            self._listener.disarm(self._connection)
        with state.lock:
            for request, rows in zip(requests, pages, strict=True):
                buffer.receive(request, rows, self._clock())
            self._unfinished = any(request.topic.cursor is not None for request in requests)
        if any(pages):
            state.wake_publisher.set()
        if unsendable := [row for rows in pages for row in rows if row.hold]:
            holds.hold(self._connection, state.lease, unsendable)
        # These chores come after the publisher has been woken, so that a fresh event does not wait for them.
        if self._last_stamp > watermark:  # a delayed event draws a stamp too, and may be the next that is due
            state.wake_timers.set()
        if self._last_stamp > self._watermark.value and self._is_time_to_sample():
            self._sample(self._last_stamp)
        return self._release_held() or self._unfinished or len(requests) == TOPICS_PER_PAGE

    def _discover(self) -> None:
        now, buffer = self._clock(), self._state.buffer
        names, last_stamp = pending.topics(self._connection, buffer.watermark)
        self._discovered_at = self._clock()
        if last_stamp < buffer.watermark:  # the sequence was set back, so this is not the database that we have read
            raise LeaseLost
        if last_stamp != self._last_stamp:
            self._last_stamp, self._active_at = last_stamp, now
        with self._state.lock:
            buffer.discovered(names, new_watermark=self._watermark.value)
            buffer.rescanned(self._state.first_stamps)
            self._state.first_stamps = {}

    def _store_refused(self) -> None:
        state = self._state
        with state.lock:
            refused, state.buffer.refused = state.buffer.refused, []
        if not refused:
            return
        holds.hold(self._connection, state.lease, [each.row for each in refused], [each[2:] for each in refused])
        state.progress.refused += len(refused)
        for topic, row, _, error in refused:
            log.error("Event %s of topic %r is a dead letter, and holds its key: %s", row.id, topic.name, error)
        with state.lock:
            for topic in {each.topic for each in refused}:
                topic.abandon([each.row for each in refused if each.topic is topic])

    def _store_expired(self) -> None:
        state = self._state
        with state.lock:
            expired, state.buffer.expired = state.buffer.expired, []
        if not expired:
            return
        rows = [row for _, batch in expired for row in batch]
        for row in rows:
            row.hold = "expired"
        holds.hold(self._connection, state.lease, rows)
        with state.lock:
            for topic, batch in expired:
                topic.unload(batch)

    def _release_held(self) -> bool:
        if self._clock() - self._released_at < RELEASE_EVERY:
            return False
        self._released_at = self._clock()
        if not holds.any_due(self._connection):
            return False
        released = holds.release(self._connection, self._state.lease)
        with self._state.lock:
            for name, stamp in released.items():
                self._state.buffer.topic(name).rewind(stamp)
        if released:
            self._released_at = float("-inf")  # there may be more
        return bool(released)

    def _check_cancellations(self) -> None:
        """Only this thread adds or removes a topic or sets its `cancelling`, so it can read those without the lock."""
        now = self._clock()
        for topic in self._state.buffer.topics.values():
            if topic.cancelling and now >= topic.cancelling.check_at:
                still = pending.being_deleted(self._connection, list(topic.cancelling.stamps))
                with self._state.lock:
                    topic.reconsider(still, now)
