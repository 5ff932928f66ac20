"""The thread that loads pending events into the buffer, and sleeps when there are none."""

import logging
import time

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.buffer import TOPICS_PER_PAGE
from outbox.relay.buffer.row import DOUBTFUL
from outbox.relay.buffer.state import LeaderState
from outbox.relay.lease import LeaseLost
from outbox.relay.reading import pending
from outbox.relay.reading.listener import NAP_SECONDS, Listener
from outbox.relay.reading.watermark import Watermark
from outbox.relay.results import holds

log = logging.getLogger("outbox.relay")

SAMPLE_EVERY = 0.05  # reading pg_locks briefly locks every backend's own table of locks
RELEASE_EVERY = 0.5
BACKLOG_LOOK = 0.02  # how long pages may follow each other without a look for other topics
AWAKE_FOR = 0.01  # after the last commit seen
FASTEST_POLL, SLOWEST_POLL = 0.001, 0.05  # faster polls take time from busy writers


class Reader:
    def __init__(self, state: LeaderState, connection: DatabaseConnection, listener: Listener) -> None:
        self._state, self._connection, self._listener = state, connection, listener
        self._watermark = Watermark()
        self._last_stamp = 0
        self._on_disk = 0  # every event up to this stamp is, so a backlog's pages need not each wait for the disk
        self._unfinished = False  # the last pass left rows unread
        self._looked_at = self._sampled_at = self._released_at = float("-inf")
        self._active_at = time.monotonic()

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
        idle = time.monotonic() - self._active_at
        if idle > AWAKE_FOR and self._fall_asleep():
            return NAP_SECONDS
        return min(max(idle / 10, FASTEST_POLL), SLOWEST_POLL)

    def _fall_asleep(self) -> bool:
        """Only once every stamp drawn has been looked for. Whoever draws the next one then sees that we sleep."""
        watermark = self._state.buffer.watermark
        return watermark == self._last_stamp and self._listener.arm(self._connection, watermark)

    def _is_time_to_sample(self) -> bool:
        """Also once in each lull, so at most once in `AWAKE_FOR`. Until then the relay could not sleep."""
        now = time.monotonic()
        return now - self._sampled_at > SAMPLE_EVERY or self._sampled_at < self._active_at + AWAKE_FOR < now

    def _sample(self, last_stamp: int) -> None:
        self._watermark.observe(last_stamp, pending.committing(self._connection))
        self._sampled_at = time.monotonic()

    def _read(self) -> bool:
        """One pass. Returns whether there may be more to read at once."""
        state, buffer = self._state, self._state.buffer
        self._hold_refused()
        self._hold_expired()
        self._examine_doubts()
        watermark = buffer.watermark
        if not self._unfinished or time.monotonic() - self._looked_at > BACKLOG_LOOK:
            self._discover()
        with state.lock:
            buffer.has_long_pages = self._connection.is_costly()
            requests = buffer.plan(time.monotonic())
        pages = pending.pages(self._connection, state.lease, requests, self._on_disk) if requests else []
        if any(pages):
            self._active_at = time.monotonic()
        if any(rows and rows[-1].stamp > self._on_disk for rows in pages):
            self._on_disk, self._listener.armed = buffer.watermark, False
        elif self._listener.armed and self._last_stamp > buffer.watermark:
            self._listener.disarm(self._connection)
        with state.lock:
            for request, rows in zip(requests, pages, strict=True):
                buffer.receive(request, rows, time.monotonic())
            self._unfinished = any(request.topic.cursor is not None for request in requests)
        if any(pages):
            state.wake_publisher.set()
        if unsendable := [row for rows in pages for row in rows if row.hold and row.hold != DOUBTFUL]:
            holds.hold(self._connection, state.lease, unsendable)
        # The rest comes after the publishing, which would otherwise wait for it.
        if self._last_stamp > watermark:  # a delayed event draws a stamp too
            state.wake_timers.set()
        if self._last_stamp > self._watermark.settled and self._is_time_to_sample():
            self._sample(self._last_stamp)
        return self._release_held() or self._unfinished or len(requests) == TOPICS_PER_PAGE

    def _discover(self) -> None:
        now, buffer = time.monotonic(), self._state.buffer
        names, last_stamp = pending.topics(self._connection, buffer.watermark)
        self._looked_at = time.monotonic()
        if last_stamp < buffer.watermark:  # the sequence was set back, so this is not the database that we have read
            raise LeaseLost
        if last_stamp != self._last_stamp:
            self._last_stamp, self._active_at = last_stamp, now
        with self._state.lock:
            buffer.discovered(names, settled=self._watermark.settled)
            buffer.rescanned(self._state.first_stamps)
            self._state.first_stamps = {}

    def _hold_refused(self) -> None:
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

    def _hold_expired(self) -> None:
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
        if time.monotonic() - self._released_at < RELEASE_EVERY:
            return False
        self._released_at = time.monotonic()
        if not holds.any_due(self._connection):
            return False
        released = holds.release(self._connection, self._state.lease)
        with self._state.lock:
            for name, stamp in released.items():
                self._state.buffer.topic(name).rewind(stamp)
        if released:
            self._released_at = float("-inf")  # there may be more
        return bool(released)

    def _examine_doubts(self) -> None:
        """Only this thread changes the buffer's topics and their doubts."""
        now = time.monotonic()
        for topic in self._state.buffer.topics.values():
            if topic.doubt and now >= topic.doubt.examine_at:
                still = pending.being_deleted(self._connection, list(topic.doubt.stamps))
                with self._state.lock:
                    topic.reconsider(still, now)
