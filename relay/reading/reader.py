"""The thread that loads pending events into the buffer, and sleeps when there are none.

Each pass discovers which topics have new rows, asks the buffer what it has room for, and reads that as one page. The
reader's positions are all stamps. From the lowest to the highest:

    ──────┬────────────┬────────────────────┬────────────────────┬──────────────┬──────► stamps
       _on_disk  _discovered_up_to  _watermark.value        _last_stamp   the sequence
          │            │                    │                    │              └ drawn by writers as they commit
          │            │                    │                    └ the last one seen. `read_up_to`: no page goes higher
          │            │                    └ no more events can appear up to here. Above it, commits may be under way
          │            └ that value at the last discovery. The topics of all pending rows up to here are known
          └ that value when a page last waited for the disk. Pages of rows up to here need not wait again

While every writer's commit waits for the disk, as is usual, `_on_disk` is simply `_last_stamp`, and no page waits.

Each topic also has a `cursor`, above which its next page starts. No page starts above `_discovered_up_to`, as a
lower stamp can still appear above that. Rows above the watermark are published all the same, and later pages leave
them out by id. A cursor moves back whenever rows have to be read again.

Between pages this thread also moves events into and out of the held table, so that no page sees such a move half done.
"""

import logging

from msgspec.structs import replace

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.planning import Request
from outbox.relay.lease import LeaseLost
from outbox.relay.reading import pending
from outbox.relay.reading.listener import Listener, Sleep
from outbox.relay.reading.watermark import Watermark
from outbox.relay.results import holds
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

RELEASE_EVERY = 0.5  # between looks for keys whose dead letter has been replayed or discarded
DISCOVER_EVERY = 0.02  # how long pages may follow each other without a look for other topics
DISCOVER_SHARE = 0.05  # the most of a backlog's time that the round trips of those looks may take
FASTEST_POLL, SLOWEST_POLL = 0.001, 0.05  # faster polls take time from busy writers


class Reader:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._state, self._buffer, self._connection = state, state.buffer, connection
        self._listener = Listener(state, connection)
        self._tuning, self._clock = state.tuning, state.tuning.clock
        self._on_disk = self._discovered_up_to = self._last_stamp = 0
        self._watermark = Watermark()
        self._unfinished = False  # the last pass left rows unread
        self._is_quiet = False  # nothing was committed during the sleep that has just ended
        self._discovered_at = self._sampled_at = self._released_at = float("-inf")
        self._active_at = self._clock()

    def run(self) -> None:
        state, wake = self._state, self._buffer.wake_reader
        state.lease.read_origin(self._connection)  # not on the lease's thread, since it can wait for a replica
        self._buffer.start_above(pending.take_over(self._connection, state.lease))
        self._sample(pending.last_stamp(self._connection))
        while not (state.draining.is_set() or state.threads.ended.is_set()):
            state.progress.liveness.beat()
            wake.clear()
            if self._buffer.is_ahead():
                wake.wait(SLOWEST_POLL)
            elif not self._read():
                self._rest()

    def _rest(self) -> None:
        """A commit that is under way will not notify, so we may sleep only once the watermark has passed them all."""
        idle = self._clock() - self._active_at
        may_sleep = idle > self._tuning.awake_for and self._discovered_up_to == self._last_stamp
        slept = self._listener.sleep(self._last_stamp) if may_sleep else Sleep.IMPOSSIBLE
        self._is_quiet = slept is Sleep.UNDISTURBED
        if slept is Sleep.IMPOSSIBLE:
            self._buffer.wake_reader.wait(min(max(idle / 10, FASTEST_POLL), SLOWEST_POLL))

    def _is_time_to_discover(self) -> bool:
        """Within a backlog. No page is read meanwhile, so a far database is asked less often."""
        return self._clock() - self._discovered_at > max(DISCOVER_EVERY, self._connection.quickest / DISCOVER_SHARE)

    def _is_time_to_sample(self) -> bool:
        """At intervals, and also once when traffic stops: we cannot sleep until the watermark has caught up."""
        now, quiet_from = self._clock(), self._active_at + self._tuning.awake_for
        return now - self._sampled_at > self._tuning.sample_every or self._sampled_at < quiet_from < now

    def _sample(self, last_stamp: int) -> None:
        self._watermark.observe(last_stamp, pending.committing(self._connection))
        self._sampled_at = self._clock()

    def _read(self) -> bool:
        """One pass. Returns whether there may be more to read at once."""
        self._hold_unsendable()
        self._check_cancellations()
        discovered_before = self._discovered_up_to
        if self._is_quiet:  # the next arming will show any commit that has come since
            self._is_quiet = False
        elif not self._unfinished or self._is_time_to_discover():
            self._discover()
        is_slow = self._connection.is_slower_than(self._tuning.slow_query)
        requests = self._buffer.plan(self._tuning.long_page_rows if is_slow else self._tuning.page_rows)
        self._unfinished = bool(requests) and self._read_page(requests)
        # These chores come after the page, so that a fresh event does not wait for them.
        if self._last_stamp > self._discovered_up_to:
            self._listener.disarm()
        if self._last_stamp > discovered_before:  # a delayed event draws a stamp too, and may be the next that is due
            self._state.wake_timers.set()
        if self._last_stamp > self._watermark.value and self._is_time_to_sample():
            self._sample(self._last_stamp)
        return self._release_held() or self._unfinished

    def _discover(self) -> None:
        now = self._clock()
        last_stamp, names, is_durable = pending.discover(self._connection, self._discovered_up_to)
        self._discovered_at = self._clock()
        if last_stamp < self._discovered_up_to:  # the sequence was set back, so this is not the database that we read
            raise LeaseLost
        if last_stamp != self._last_stamp:
            self._last_stamp, self._active_at = last_stamp, now
        self._discovered_up_to = self._watermark.value
        self._on_disk = last_stamp if is_durable else self._on_disk
        self._buffer.discovered(names, new_watermark=self._discovered_up_to)

    def _read_page(self, requests: list[Request]) -> bool:
        """Returns whether any topic has more."""
        pages = pending.pages(self._connection, self._state.lease, requests, self._on_disk, self._clock)
        has_more = self._buffer.receive(requests, pages)
        if any(pages):
            self._active_at = self._clock()
        if any(rows and rows[-1].stamp > self._on_disk for rows in pages):
            self._on_disk = max(self._on_disk, self._discovered_up_to)  # the page has waited for the disk
        if unsendable := [row for rows in pages for row in rows if row.hold]:
            holds.hold(self._connection, self._state.lease, unsendable)
        return has_more

    def _hold_unsendable(self) -> None:
        """Move the events that Kafka has refused, and those that expired in memory, to the held table."""
        lease, (refused, expired) = self._state.lease, self._buffer.to_hold()
        if refused:
            reasons = [(each.error_class, each.error) for each in refused]
            holds.hold(self._connection, lease, [each.chunk.rows[0] for each in refused], reasons)
            self._state.progress.refused += len(refused)
        for chunk, _, _, error in refused:
            [row] = chunk.rows
            log.error("Event %s of topic %r is a dead letter, and holds its key: %s", row.id, chunk.topic, error)
        if expired:
            rows = [replace(row, hold="expired") for chunk in expired for row in chunk.rows]
            holds.hold(self._connection, lease, rows)
        if refused or expired:
            self._buffer.unload([each.chunk for each in refused] + expired)

    def _release_held(self) -> bool:
        if self._clock() - self._released_at < RELEASE_EVERY:
            return False
        self._released_at = self._clock()
        if not holds.any_due(self._connection):
            return False
        released = holds.release(self._connection, self._state.lease)
        self._buffer.released(released)
        if released:
            self._released_at = float("-inf")  # there may be more
        return bool(released)

    def _check_cancellations(self) -> None:
        for topic, stamps in self._buffer.cancellations_to_check().items():
            self._buffer.reconsider(topic, pending.being_deleted(self._connection, stamps))
