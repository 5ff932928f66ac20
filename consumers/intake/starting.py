"""Decide where to start reading a partition, from its stored position, its group's offset and its log. No I/O.

The rule is to miss nothing that Kafka still has, and to report as an incident whatever cannot or may not be read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from outbox.consumers.intake.logs import LogState
from outbox.consumers.scheduling import ranges
from outbox.consumers.storage.incidents import Incident
from outbox.consumers.storage.positions import DatabaseState, Position
from outbox.consumers.storage.unhandled import LONGEST_DEPLOY, PassedOver
from outbox.incidents import IncidentKind
from outbox.kafka.commits import Commit


@dataclass
class Start:
    position: Position
    incidents: list[Incident] = field(default_factory=list)
    is_moved_back: bool = False  # by somebody, on purpose
    has_new_offsets: bool = False  # from the position on, offsets that we knew may now belong to other messages
    is_precaution: bool = False  # it has gone back although the log was probably only compacted
    has_lost_revision: bool = False  # the database has lost work that moved no offset
    unhandled: list[PassedOver] = field(default_factory=list)  # the types that still have no handler
    read_back: list[PassedOver] = field(default_factory=list)  # the types to fetch from below the position
    has_grown: bool = False  # the topic has gained partitions since the first event of those types

    def report(self, kind: IncidentKind, first: int, end: int) -> None:
        """`end` is the offset after the last. An empty range is no incident."""
        if first < end:
            self.incidents.append(Incident(kind, first, end - 1))


def choose_start(stored: Position | None, commit: Commit | None, log: LogState, first_offset: int = 0) -> Start:
    """`first_offset` is where the consumer's `start` lies. It counts only if there is no position and no commit."""
    start = _without_position(commit, log, first_offset) if stored is None else Start(stored)
    is_stale = commit is not None and commit.is_stale(start.position.generation, start.position.stale_offset)
    if commit and commit.generation > start.position.generation:
        _recover_seek(start, commit, log)
    # We commit to Kafka only what we have stored, so a higher revision there means that the database has gone back.
    start.has_lost_revision = commit is not None and commit.revision > start.position.revision
    if is_recreated(start.position, log):
        _begin_new_topic(start, log)
    elif is_truncated(start.position, log):
        _go_back_before_loss(start, log)
    # After a break, an offset that we committed before it belongs to the old log, and says nothing of this one.
    is_of_old_log = start.has_new_offsets and commit and commit.first_offset is not None and not start.has_lost_revision
    if commit and not (is_of_old_log or is_stale):
        _compare_with_group(start, commit, log)
    if may_be_truncated(log) and not start.has_new_offsets:
        start.is_precaution = start.position.reread_until <= start.position.next_offset  # no other reason to reread
        offset = max((log.intact_through or 0) + 1, _last_skip_end(start.position))
        _go_back_to(start, min(start.position.next_offset, offset), log)
    position = start.position
    past_skip = min(ranges.first_outside(position.skipped, position.next_offset), log.end)
    position = position._replace(next_offset=max(position.next_offset, past_skip))
    start.report(IncidentKind.REMOVED, position.next_offset, log.start)
    start.position = position._replace(
        next_offset=max(position.next_offset, log.start),
        revision=max(position.revision, commit.revision if commit else 0) + start.has_new_offsets,
        topic_id=log.topic_id or position.topic_id,
        read_back_offset=None,
        awaited=None,
    )
    return start


def is_recreated(position: Position, log: LogState) -> bool:
    return None not in (position.topic_id, log.topic_id) and position.topic_id != log.topic_id


def is_truncated(position: Position, log: LogState) -> bool:
    return log.has_lost_sample or log.end < position.next_offset


def may_be_truncated(log: LogState) -> bool:
    """Compaction removes a sample, but so does a loss after which a transaction marker lands on its offset.

    The two look alike, so we read again from the newest sample that is left, and report nothing.
    """
    return log.has_absent_sample and log.intact_through is not None


def _without_position(commit: Commit | None, log: LogState, first_offset: int) -> Start:
    if commit is None and first_offset > log.start:
        return Start(Position(first_offset, first_offset, skipped=(range(first_offset),)))
    if commit is None:
        return Start(Position(log.start, log.start))
    if commit.first_offset is None:  # the group was read by another program, or by a release that kept no position
        return Start(Position(commit.offset, commit.offset if commit.offset <= log.end else log.start))
    # One of our consumers committed it, so there was a position, and this database has lost it or never had it.
    skipped = ranges.joined(commit.skipped)
    start = Start(Position(commit.first_offset, commit.first_offset, skipped=skipped))
    start.report(IncidentKind.NOT_REREAD, ranges.first_outside(skipped, log.start), commit.first_offset)
    return start


def _recover_seek(start: Start, commit: Commit, log: LogState) -> None:
    """The database has gone back to before a seek. What that skipped stays skipped.

    A seek backwards is not made again unasked: whatever prepared for it, such as emptying a projection, is undone too.
    """
    old = start.position
    start.report(IncidentKind.SEEK_LOST, max(commit.sought_offset, log.start), old.next_offset)
    skipped = ranges.below(old.skipped, old.next_offset) + ranges.from_on(commit.skipped, old.next_offset)
    start.position = old._replace(
        generation=commit.generation,
        sought_offset=commit.sought_offset,
        stale_offset=None,
        skipped=ranges.joined(skipped),
    )


def _last_skip_end(position: Position) -> int:
    """Where the last skip that it has passed ends. Going back further would need offsets that may have been reused."""
    return max((it.stop for it in ranges.below(position.skipped, position.next_offset)), default=0)


def _begin_new_topic(start: Start, log: LogState) -> None:
    """It may have been filled with the old one's messages, as on a mirrored cluster, so all of it counts as reread."""
    old = start.position
    last_read = old.next_offset - 1
    start.incidents.append(Incident(IncidentKind.TOPIC_RECREATED, min(old.first_offset, last_read), last_read))
    start.position = Position(0, 0, reread_until=log.end, revision=old.revision, generation=old.generation)
    start.has_new_offsets = True


def _go_back_before_loss(start: Start, log: LogState) -> None:
    old = start.position
    if log.intact_through is None or log.intact_through + 1 < _last_skip_end(old):
        offset = max(min(max(old.first_offset, _last_skip_end(old)), log.end), log.start)
        start.report(IncidentKind.NOT_REREAD, log.start, offset)  # the loss may reach below where the consumer began
    else:
        offset = min(log.intact_through + 1, old.next_offset)
    read_until = max([old.next_offset, *(sample.offset + 1 for sample in old.samples)])
    start.incidents.append(Incident(IncidentKind.LOG_TRUNCATED, offset, max(offset, read_until - 1)))
    _go_back_to(start, offset, log)
    start.position = start.position._replace(skipped=ranges.below(old.skipped, offset))


def _go_back_to(start: Start, offset: int, log: LogState) -> None:
    old, start.has_new_offsets = start.position, True
    start.position = old._replace(
        next_offset=offset,
        first_offset=min(old.first_offset, offset),
        reread_until=min(max(old.next_offset, old.reread_until), log.end),
        group_offset=min(old.group_offset, log.end),
        samples=tuple(sample for sample in old.samples if sample.offset < offset),
    )


def _compare_with_group(start: Start, commit: Commit, log: LogState) -> None:
    """Our own commit is never ahead of what we have stored, and may well be behind it."""
    old, furthest = start.position, min(max(commit.offset, commit.furthest), log.end)
    if furthest > max(old.next_offset, old.group_offset) or start.has_lost_revision:
        start.report(IncidentKind.GROUP_AHEAD, max(old.next_offset, log.start), furthest)
        start.position = old._replace(
            reread_until=max(old.reread_until, furthest), group_offset=max(old.group_offset, furthest)
        )
    elif commit.first_offset is None and (offset := max(commit.offset, log.start)) < old.next_offset:
        start.report(IncidentKind.GROUP_MOVED_BACK, offset, old.next_offset)
        start.is_moved_back = True
        start.position = old._replace(
            next_offset=offset,
            first_offset=min(old.first_offset, offset),
            reread_until=0,
            group_offset=0,
            skipped=ranges.below(old.skipped, offset),
        )


def choose_read_back(
    start: Start,
    passed_over: list[PassedOver],
    handles: Callable[[PassedOver], bool],
    log: LogState,
    database: DatabaseState,
) -> None:
    """Sort the types that were passed over into those still unhandled, those to read back, and those missed."""
    offset = start.position.next_offset
    for it in passed_over:
        if start.has_new_offsets:
            it = it._replace(first_offset=min(it.first_offset, offset), last_offset=min(it.last_offset, offset - 1))
        is_deploy = _looks_like_a_deploy(it, database, start.position.sought_at)
        if not handles(it):
            start.unhandled.append(it)
        elif it.first_offset >= offset and (start.has_new_offsets or start.is_moved_back or not is_deploy):
            continue  # all of them are about to be read anyway
        elif is_deploy:  # even from above the position, because later events of their keys may have been handled
            start.read_back.append(it._replace(first_offset=max(it.first_offset, log.start)))
            start.report(IncidentKind.REMOVED, it.first_offset, min(log.start, it.last_offset + 1))
        else:
            first, last = it.first_offset, min(it.last_offset, offset - 1)
            start.incidents.append(Incident(IncidentKind.TYPE_MISSED, first, last, it.type, it.events))
    if start.read_back:
        first = min(it.first_offset for it in start.read_back)
        start.position = start.position._replace(revision=start.position.revision + 1, read_back_offset=first)


def _looks_like_a_deploy(it: PassedOver, database: DatabaseState, sought_at: datetime | None) -> bool:
    """A type that has been around for longer was ignored on purpose, and its new handler may not expect the past.

    Nor is a type read back across a seek, which has said where the consumer is to go on.
    """
    since = max(database.now - LONGEST_DEPLOY, database.began_at or database.now)
    return it.first_event_at > max(since, sought_at or since)
