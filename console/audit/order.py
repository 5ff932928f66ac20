"""Find events whose first arrival in Kafka came after that of a later event of their key.

Stamps are drawn during COMMIT, so of two commits that overlap, the one with the higher stamp can rightly be published
first. The relay notes where that may have happened, and there a pair is a finding only if something else rules it out.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from outbox import wire
from outbox.console.audit.context import AuditContext
from outbox.console.audit.report import Discrepancy
from outbox.console.audit.scratch import SECOND, shown
from outbox.console.audit.topic_log import CLOCK_SKEW, PartitionLog, TopicLog
from outbox.db.connection import array

LONGEST_COMMIT = 60 * SECOND

MAY_OVERLAP = (
    "they arrived after a higher stamp of their key, as they may if the two commits overlapped. "
    "If a key's writers always lock one row, use --strict-order"
)
MAY_BE_COPIES = "they arrived late, and may be copies of messages that Kafka has removed"
SPREAD = "these keys are in several partitions, and no ce_movedfrom header gives the order between those"

# The first arrival of each event whose key is doubtful: in several partitions, or with a stamp that falls. Only this
# database's events count, since another's stamps come from another sequence. A message is a copy, and is left out, if
# the relay marked its event sent at an earlier offset.
# Each move of a key raises the highest old count in its headers, so that sorts its stays in different partitions. A
# message with no header, from an earlier release of the relay, belongs to the stay of the message before it.
_ARRIVALS = """
WITH doubtful_keys AS (
    SELECT key FROM (
        SELECT key, stamp < lag(stamp) OVER of_key OR part <> lag(part) OVER of_key AS is_doubtful FROM messages
        WHERE key IS NOT NULL AND stamp IS NOT NULL WINDOW of_key AS (PARTITION BY key ORDER BY part, place)
    ) WHERE is_doubtful
)
SELECT m.key, m.part, m.place, m.stamp, m.id, s.time, m.moved_from
FROM (
    SELECT id, part, min(place) AS place, key, stamp, moved_from, stay FROM (
        SELECT *, max(old_count) OVER (PARTITION BY key, part ORDER BY place) AS stay FROM messages
        WHERE key IS NOT NULL AND stamp IS NOT NULL AND id IN (SELECT id FROM messages WHERE key IN doubtful_keys)
    )
    GROUP BY id, part
) AS m CROSS JOIN sent AS s ON s.topic = :topic AND s.id = m.id
WHERE NOT (s.part = m.part AND s.place < m.place AND s.stamp = m.stamp)
ORDER BY m.key, m.stay, m.part, m.place"""

# Stamps are drawn in order, each after its event was recorded. So a late event's COMMIT began no earlier than the
# latest time at which any event with a lower stamp was recorded.
_DATE_COMMITS = """
UPDATE late SET began = dated.began FROM (
    SELECT id, is_late, max(time) OVER (ORDER BY stamp) AS began
    FROM (SELECT id, stamp, time, 1 AS is_late FROM late UNION ALL SELECT NULL, stamp, time, 0 FROM sent)
) AS dated
WHERE dated.is_late AND dated.id = late.id"""

# With a copy in another partition, as after partitions were added, the late arrival may not be the first.
_LATE = """
SELECT *, (SELECT max(moved_from) FROM messages WHERE id = late.id) FROM late
WHERE NOT EXISTS (SELECT 1 FROM messages WHERE id = late.id AND part <> late.part)
ORDER BY part, place"""

# For each late event and the one that overtook it, the last four fields of `Late`. A schedule's run does not hold its
# key while it is dead, so a replayed one is rightly late, and is left out. Runs and delayed events are stamped by the
# relay, which takes none of the application's locks, so their stamps are in no fixed order with other events'.
_PAIRS = """
SELECT late.id::text, (date_part('epoch', greatest(other.recorded_at, other.due_at)) * 1e6)::bigint,
       late.recorded_at = other.recorded_at AND late.xmin = other.xmin
           AND late.due_at IS NULL AND other.due_at IS NULL,
       late.due_at IS NOT NULL OR other.due_at IS NOT NULL OR EXISTS (
           SELECT FROM {schema}.schedule_runs WHERE fired_at = other.recorded_at AND event_id = other.id OFFSET 0
       ),
       (SELECT bool_or(overtaken) FROM {schema}.sent_as(late.id)) IS NOT FALSE
FROM unnest(%(ids)s::uuid[], %(others)s::uuid[]) AS given (id, other),
    LATERAL (SELECT xmin, * FROM {schema}.events WHERE id = given.id OFFSET 0) AS late,
    LATERAL (SELECT xmin, * FROM {schema}.events WHERE id = given.other OFFSET 0) AS other
WHERE NOT EXISTS (
    SELECT FROM {schema}.schedule_runs WHERE fired_at = late.recorded_at AND event_id = late.id OFFSET 0
)"""


class Late(NamedTuple):
    id: str
    stamp: int
    partition: int
    offset: int
    key: bytes
    time: int
    overtaker: str
    began: int  # its COMMIT began no earlier
    moved_from: bytes | None
    overtaker_time: int
    is_one_transaction: bool
    is_stamped_by_relay: bool
    may_be_overtaken: bool


def find(audit: AuditContext, log: TopicLog) -> None:
    spread = _collect(audit, log)
    oldest = audit.scratch.scalar("SELECT min(time) FROM late")
    if oldest is not None and log.look_back(oldest):  # the first arrival may lie before `since`
        spread = _collect(audit, log)
    audit.report.cannot_check(log.topic, SPREAD, spread)
    if oldest is None:
        return
    audit.scratch.run(_DATE_COMMITS)
    for rows in audit.scratch.pages(_LATE):
        for late in _confirmed(audit, rows):
            _judge(audit, log, late)


def _collect(audit: AuditContext, log: TopicLog) -> int:
    """Fill the late table. Returns the number of keys whose arrivals are not all in one known order."""
    audit.scratch.run("DELETE FROM late")
    spread = 0
    for _, of_key in groupby(audit.scratch.run(_ARRIVALS, topic=log.topic), itemgetter(0)):
        for index, (_, arrivals) in enumerate(groupby(_numbered_by_run(of_key), itemgetter(0))):
            spread += index == 1
            for row in _overtaken(arrival for _, arrival in arrivals):
                audit.scratch.insert("late", [row])
    return spread


def _numbered_by_run(of_key: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    """Each arrival with the number of its run, within which our consumers keep the order.

    A run goes on in another partition if the first message there names an old place that includes the one before.
    """
    run, last_partition, last_offset = 0, None, 0
    for arrival in of_key:
        _, partition, offset, *_, moved_from = arrival
        if partition != last_partition:
            places = wire.old_places(moved_from or b"")
            run += not any(it.partition == last_partition and last_offset < it.end for it in places)
        last_partition, last_offset = partition, offset
        yield run, arrival


def _overtaken(arrivals: Iterator[Any]) -> Iterator[tuple[object, ...]]:
    """Each arrival whose stamp is below an earlier one's, with that overtaker.

    The arrival just before it is preferred. Otherwise one very early event would be blamed for every swap after it.
    """
    highest = last = (-1, "")
    for key, partition, offset, stamp, event_id, time, _ in arrivals:
        if stamp < highest[0]:
            yield event_id, stamp, partition, offset, key, time, (last if stamp < last[0] else highest)[1], None
        last = stamp, event_id
        highest = max(highest, last)


def _confirmed(audit: AuditContext, rows: list[Any]) -> list[Late]:
    found = audit.connection.read(_PAIRS, ids=array([row[0] for row in rows]), others=array([row[6] for row in rows]))
    details = {event_id: rest for event_id, *rest in found}
    return [Late._make((*row, *details[row[0]])) for row in rows if row[0] in details]


def _judge(audit: AuditContext, log: TopicLog, late: Late) -> None:
    if _may_be_a_copy(log, late):
        audit.report.cannot_check(log.topic, MAY_BE_COPIES)
    elif (
        not late.may_be_overtaken
        or late.is_one_transaction
        or late.overtaker_time - late.began > LONGEST_COMMIT
        or (audit.strict_order and not late.is_stamped_by_relay)
    ):
        place = late.partition, late.offset
        audit.report.add(
            Discrepancy("out_of_order", log.topic, f"after {late.overtaker}", late.id, shown(late.key), *place)
        )
    elif not late.is_stamped_by_relay:  # one that the relay stamps has no place in the order to lose
        audit.report.cannot_check(log.topic, MAY_OVERLAP)


def _may_be_a_copy(log: TopicLog, late: Late) -> bool:
    """Whether Kafka has removed, from a partition of its key, any message that came after the event was recorded."""
    numbers = {late.partition, *(place.partition for place in wire.old_places(late.moved_from or b""))}
    earliest = late.time - CLOCK_SKEW
    return any(_has_removed_since(log, log.partitions[number], earliest) for number in numbers & log.partitions.keys())


def _has_removed_since(log: TopicLog, partition: PartitionLog, earliest: int) -> bool:
    if 0 < partition.start >= partition.read_from and earliest <= (partition.oldest_at or 0):
        return True
    return earliest <= partition.whole_since and (partition.shrank or log.policy.compacts)
