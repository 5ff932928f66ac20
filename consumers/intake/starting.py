"""Decide where to start reading a partition, from its stored position, its group's offset and its log. No I/O.

The rule is to miss nothing that Kafka still has, and to report as an incident whatever cannot or may not be read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from outbox.consumers.intake.logs import LogState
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
    has_new_offsets: bool = False  # from the position on, offsets that we knew now belong to other messages
    unhandled: list[PassedOver] = field(default_factory=list)  # the types that still have no handler
    read_back: list[PassedOver] = field(default_factory=list)  # the types to fetch from below the position

    def report(self, kind: IncidentKind, first: int, end: int) -> None:
        """`end` is the offset after the last. An empty range is no incident."""
        if first < end:
            self.incidents.append(Incident(kind, first, end - 1))


def choose_start(stored: Position | None, commit: Commit | None, log: LogState) -> Start:
    start = _without_position(commit, log) if stored is None else Start(stored)
    if is_recreated(start.position, log):
        last_read = start.position.next_offset - 1
        return Start(
            Position(log.start, log.start, topic_id=log.topic_id),
            [Incident(IncidentKind.TOPIC_RECREATED, min(start.position.first_offset, last_read), last_read)],
            has_new_offsets=True,
        )
    if is_truncated(start.position, log):
        _go_back_before_loss(start, log)
    elif commit:
        _compare_with_group(start, commit, log)
    position = start.position
    start.report(IncidentKind.REMOVED, position.next_offset, log.start)
    start.position = position._replace(
        next_offset=max(position.next_offset, log.start), topic_id=log.topic_id or position.topic_id
    )
    return start


def is_recreated(position: Position, log: LogState) -> bool:
    return None not in (position.topic_id, log.topic_id) and position.topic_id != log.topic_id


def is_truncated(position: Position, log: LogState) -> bool:
    return log.has_lost_sample or log.end < position.next_offset


def _without_position(commit: Commit | None, log: LogState) -> Start:
    if commit is None:
        return Start(Position(log.start, log.start))
    if commit.first_offset is None:  # the group was read by another program, or by a release that kept no position
        return Start(Position(commit.offset, commit.offset if commit.offset <= log.end else log.start))
    # One of our consumers committed it, so there was a position, and this database has lost it or never had it.
    start = Start(Position(commit.first_offset, commit.first_offset))
    start.report(IncidentKind.NOT_REREAD, log.start, commit.first_offset)
    return start


def _go_back_before_loss(start: Start, log: LogState) -> None:
    old = start.position
    if log.intact_through is None:
        offset = max(min(old.first_offset, log.end), log.start)
        start.report(IncidentKind.NOT_REREAD, log.start, offset)  # the loss may reach below where the consumer began
    else:
        offset = min(log.intact_through + 1, old.next_offset)
    read_until = max([old.next_offset, *(sample.offset + 1 for sample in old.samples)])
    start.incidents.append(Incident(IncidentKind.LOG_TRUNCATED, offset, max(offset, read_until - 1)))
    start.has_new_offsets = True
    start.position = old._replace(
        next_offset=offset,
        first_offset=min(old.first_offset, offset),
        reread_until=min(max(old.next_offset, old.reread_until), log.end),
        group_offset=min(old.group_offset, log.end),
        samples=tuple(sample for sample in old.samples if sample.offset < offset),
    )


def _compare_with_group(start: Start, commit: Commit, log: LogState) -> None:
    """We commit to Kafka only what we have stored, so our own offset is never ahead and may well be behind."""
    old, offset = start.position, min(commit.offset, log.end)
    if offset > old.next_offset:
        start.report(IncidentKind.GROUP_AHEAD, max(old.next_offset, log.start), offset)
        start.position = old._replace(
            reread_until=max(old.reread_until, offset), group_offset=max(old.group_offset, offset)
        )
    elif commit.first_offset is None and (offset := max(offset, log.start)) < old.next_offset:
        start.report(IncidentKind.GROUP_MOVED_BACK, offset, old.next_offset)
        start.is_moved_back = True
        start.position = old._replace(
            next_offset=offset, first_offset=min(old.first_offset, offset), reread_until=0, group_offset=0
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
        if not handles(it):
            start.unhandled.append(it)
        elif it.first_offset >= offset:  # all of them are about to be read anyway
            continue
        elif _looks_like_a_deploy(it, database):
            start.read_back.append(it._replace(first_offset=max(it.first_offset, log.start)))
            start.report(IncidentKind.REMOVED, it.first_offset, min(log.start, it.last_offset + 1))
        else:
            first, last = it.first_offset, min(it.last_offset, offset - 1)
            start.incidents.append(Incident(IncidentKind.TYPE_MISSED, first, last, it.type, it.events))


def _looks_like_a_deploy(it: PassedOver, database: DatabaseState) -> bool:
    """A type that has been around for longer was ignored on purpose, and its new handler may not expect the past."""
    return it.first_event_at > max(database.now - LONGEST_DEPLOY, database.began_at or database.now)
