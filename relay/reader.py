"""The thread that loads pending events into the window, and sleeps when there are none."""

import logging
import time

from outbox.relay import holds, pending
from outbox.relay.horizon import Horizon
from outbox.relay.lease import LeaseLost
from outbox.relay.link import Link
from outbox.relay.row import DOUBTFUL
from outbox.relay.shared import Shared
from outbox.relay.wake import NAP_SECONDS, Doorbell
from outbox.relay.window import TOPICS_PER_PAGE

log = logging.getLogger("outbox.relay")

SAMPLE_EVERY = 0.05  # reading pg_locks briefly locks every backend's own table of locks
RELEASE_EVERY = 0.5
BACKLOG_LOOK = 0.02  # how long pages may follow each other without a look for other topics
AWAKE_FOR = 0.01  # after the last commit seen
FASTEST_POLL, SLOWEST_POLL = 0.001, 0.05  # faster polls take time from busy writers


class Reader:
    def __init__(self, shared: Shared, link: Link, doorbell: Doorbell) -> None:
        self._shared, self._link, self._doorbell = shared, link, doorbell
        self._horizon = Horizon()
        self._last_stamp = 0
        self._on_disk = 0  # every event up to this stamp is, so a backlog's pages need not each wait for the disk
        self._unfinished = False  # the last pass left rows unread
        self._looked_at = self._sampled_at = self._released_at = float("-inf")
        self._active_at = time.monotonic()

    def run(self) -> None:
        shared = self._shared
        shared.window.highest = pending.read_up_to(self._link)
        self._sample(pending.last_stamp(self._link))
        while not (shared.draining.is_set() or shared.crew.ended.is_set()):
            shared.progress.vitals.beat()
            shared.wake_reader.clear()
            with shared.lock:
                is_ahead = shared.window.is_ahead()
            if is_ahead:
                shared.wake_reader.wait(SLOWEST_POLL)
            elif not self._read():
                shared.wake_reader.wait(self._rest())

    def _rest(self) -> float:
        idle = time.monotonic() - self._active_at
        if idle > AWAKE_FOR and self._fall_asleep():
            return NAP_SECONDS
        return min(max(idle / 10, FASTEST_POLL), SLOWEST_POLL)

    def _fall_asleep(self) -> bool:
        """Only once every stamp drawn has been looked for. Whoever draws the next one then sees that we sleep."""
        floor = self._shared.window.floor
        return floor == self._last_stamp and self._doorbell.arm(self._link, floor)

    def _is_time_to_sample(self) -> bool:
        """Also once in each lull, so at most once in `AWAKE_FOR`. Until then the relay could not sleep."""
        now = time.monotonic()
        return now - self._sampled_at > SAMPLE_EVERY or self._sampled_at < self._active_at + AWAKE_FOR < now

    def _sample(self, last_stamp: int) -> None:
        self._horizon.observe(last_stamp, pending.committing(self._link))
        self._sampled_at = time.monotonic()

    def _read(self) -> bool:
        """One pass. Returns whether there may be more to read at once."""
        shared, window = self._shared, self._shared.window
        self._hold_refused()
        self._hold_expired()
        self._examine_doubts()
        floor = window.floor
        if not self._unfinished or time.monotonic() - self._looked_at > BACKLOG_LOOK:
            self._discover()
        with shared.lock:
            window.has_long_pages = self._link.is_costly()
            requests = window.plan(time.monotonic())
        pages = pending.pages(self._link, shared.lease, requests, self._on_disk) if requests else []
        if any(pages):
            self._active_at = time.monotonic()
        if any(rows and rows[-1].stamp > self._on_disk for rows in pages):
            self._on_disk, self._doorbell.armed = window.floor, False
        elif self._doorbell.armed and self._last_stamp > window.floor:
            self._doorbell.disarm(self._link)
        with shared.lock:
            for request, rows in zip(requests, pages, strict=True):
                window.receive(request, rows, time.monotonic())
            self._unfinished = any(request.topic.cursor is not None for request in requests)
        if any(pages):
            shared.wake_publisher.set()
        if unsendable := [row for rows in pages for row in rows if row.hold and row.hold != DOUBTFUL]:
            holds.hold(self._link, shared.lease, unsendable)
        # The rest comes after the publishing, which would otherwise wait for it.
        if self._last_stamp > floor:  # a delayed event draws a stamp too
            shared.wake_clock.set()
        if self._last_stamp > self._horizon.settled and self._is_time_to_sample():
            self._sample(self._last_stamp)
        return self._release_held() or self._unfinished or len(requests) == TOPICS_PER_PAGE

    def _discover(self) -> None:
        now, window = time.monotonic(), self._shared.window
        names, last_stamp = pending.topics(self._link, window.floor)
        self._looked_at = time.monotonic()
        if last_stamp < window.floor:  # the sequence was set back, so this is not the database that we have read
            raise LeaseLost
        if last_stamp != self._last_stamp:
            self._last_stamp, self._active_at = last_stamp, now
        with self._shared.lock:
            window.discovered(names, settled=self._horizon.settled)
            window.rescanned(self._shared.first_stamps)
            self._shared.first_stamps = {}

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

    def _hold_expired(self) -> None:
        shared = self._shared
        with shared.lock:
            expired, shared.window.expired = shared.window.expired, []
        if not expired:
            return
        rows = [row for _, batch in expired for row in batch]
        for row in rows:
            row.hold = "expired"
        holds.hold(self._link, shared.lease, rows)
        with shared.lock:
            for topic, batch in expired:
                topic.unload(batch)

    def _release_held(self) -> bool:
        if time.monotonic() - self._released_at < RELEASE_EVERY:
            return False
        self._released_at = time.monotonic()
        if not holds.any_due(self._link):
            return False
        released = holds.release(self._link, self._shared.lease)
        with self._shared.lock:
            for name, stamp in released.items():
                self._shared.window.topic(name).rewind(stamp)
        if released:
            self._released_at = float("-inf")  # there may be more
        return bool(released)

    def _examine_doubts(self) -> None:
        """Only this thread changes the window's topics and their doubts."""
        now = time.monotonic()
        for topic in self._shared.window.topics.values():
            if topic.doubt and now >= topic.doubt.examine_at:
                still = pending.being_deleted(self._link, list(topic.doubt.stamps))
                with self._shared.lock:
                    topic.reconsider(still, now)
