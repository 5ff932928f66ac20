"""Queue events again under their own ids, and find the keys whose order that cannot restore."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from outbox.console.audit import tables
from outbox.console.audit.context import AuditContext, Progress
from outbox.console.audit.scratch import shown
from outbox.db.connection import array
from outbox.relay.reading.pending import ADVANCE_SEQUENCES, RAISE_READ_UP_TO

LONGEST_PAGE = 200_000

# An event's stamp is kept only with its state, so one in no state has none. If it reached Kafka, its message has it.
_STAMP_FROM_KAFKA = """
UPDATE resend SET stamp = (SELECT min(stamp) FROM messages WHERE id = resend.id)
WHERE topic = :topic AND stamp IS NULL"""

# Otherwise it goes after the last event of its key that was recorded before it.
_STAMP_FROM_TIME = """
UPDATE resend SET stamp = placed.stamp FROM (
    SELECT id, is_new, coalesce(max(stamp) OVER (PARTITION BY topic, key ORDER BY time, id), 0) AS stamp FROM (
        SELECT topic, key, time, id, stamp, stamp IS NULL AS is_new FROM resend
        UNION ALL
        SELECT topic, key, time, id, stamp, 0 FROM sent
        WHERE (topic, key) IN (SELECT topic, key FROM resend WHERE stamp IS NULL)
    )
) AS placed
WHERE placed.is_new AND placed.id = resend.id"""

_IN_ORDER = "SELECT id, sent_stamp, topic, key FROM resend ORDER BY topic, key, stamp, sent_stamp IS NULL, time, id"

# The advisory lock makes two repairs take turns, and the second statement's snapshot is taken under it. That queues an
# event only if it is still marked sent with the stamp that was found missing, or is still in no state. Neither is true
# of one that another repair has queued, or that has been sent again since. An erasure takes the same lock.
_QUEUE = """
SELECT pg_advisory_xact_lock(hashtext('outbox repair {schema}'));
WITH given AS MATERIALIZED (
    SELECT * FROM unnest(%(all)s::uuid[], %(stamps)s::bigint[]) WITH ORDINALITY AS given (id, stamp, n)
    WHERE NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = id::text AND erased_at IS NOT NULL OFFSET 0)
), unsent AS (
    SELECT event_id FROM {schema}.unmark(ARRAY(
        SELECT found.it FROM given,
            LATERAL (SELECT it FROM {schema}.sent_as(given.id) AS it WHERE stamp = given.stamp OFFSET 0) AS found
    ))
), in_no_state AS (
    SELECT id FROM unnest(%(ids)s::uuid[]) AS e (id)
    WHERE NOT EXISTS (SELECT FROM {schema}.scheduled WHERE event_id = e.id OFFSET 0)
      AND NOT EXISTS (SELECT FROM {schema}.held WHERE event_id = e.id OFFSET 0)
      AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id::text AND withdrawn OFFSET 0)
      AND NOT EXISTS (SELECT FROM {schema}.sent_as(e.id) OFFSET 0)
      AND e.id <> ALL (ARRAY(SELECT event_id FROM {schema}.pending WHERE event_id = ANY (%(ids)s::uuid[])))
), chosen AS MATERIALIZED (
    SELECT e.id, e.topic, e.due_at,
           coalesce(octet_length(e.payload), 0) + coalesce(octet_length(e.key), 0)
               + coalesce(octet_length(e.headers::text), 0) + octet_length(e.type) AS size
    FROM given, LATERAL (SELECT * FROM {schema}.events WHERE id = given.id OFFSET 0) AS e
    WHERE (given.id IN (SELECT event_id FROM unsent UNION ALL SELECT id FROM in_no_state)) IS TRUE
    ORDER BY n
), stamped AS MATERIALIZED (
    SELECT nextval('{schema}.stamps') AS stamp, *, (due_at > now()) IS TRUE AS is_early FROM chosen
), delayed AS (
    INSERT INTO {schema}.scheduled (stamp, event_id, size, topic, due_at)
    SELECT stamp, id, size, topic, due_at FROM stamped WHERE is_early
), queued AS (
    INSERT INTO {schema}.pending (stamp, event_id, size, topic)
    SELECT stamp, id, size, topic FROM stamped WHERE NOT is_early
)
SELECT stamp, id::text FROM stamped"""

_KEYS = """
SELECT CASE WHEN length(e.key) <= 64 THEN e.key ELSE substr(e.key, 1, 64) || sha256(e.key) END
FROM unnest(%(ids)s::uuid[]) WITH ORDINALITY AS given (id, n)
LEFT JOIN LATERAL (SELECT key FROM {schema}.events WHERE id = given.id OFFSET 0) AS e ON true ORDER BY n"""

# The keys that have a later event ahead of the one that is sent again. A delayed event that is not yet due has no place
# in the order to lose, so it is left out.
_UNORDERED = """
WITH oldest AS MATERIALIZED (
    SELECT topic, key, min(stamp) AS stamp, max(coalesce(new_stamp, 9223372036854775807)) AS new_stamp FROM resend
    WHERE key IS NOT NULL AND time <= :now GROUP BY topic, key
)
SELECT DISTINCT topic, key
FROM (SELECT topic, id, stamp, key FROM sent UNION ALL SELECT * FROM later) AS other
CROSS JOIN oldest USING (topic, key)
WHERE other.stamp > oldest.stamp AND other.stamp < oldest.new_stamp AND other.id NOT IN (SELECT id FROM resend)"""


def note_stamps(audit: AuditContext, topic: str) -> None:
    """Call it while the topic's messages are in the scratch file."""
    audit.scratch.run(_STAMP_FROM_KAFKA, topic=topic)


def plan(audit: AuditContext) -> int:
    """Put the events in their original order. Returns how many there are."""
    if audit.scratch.scalar("SELECT EXISTS (SELECT 1 FROM resend WHERE stamp IS NULL)"):
        audit.scratch.run(_STAMP_FROM_TIME)
    return int(audit.scratch.scalar("SELECT count(*) FROM resend"))


def queue(audit: AuditContext, progress: Progress) -> int:
    """Each page commits by itself."""
    audit.connection.run(ADVANCE_SEQUENCES)
    done = queued = 0
    for rows in _whole_keys(audit.scratch.run(_IN_ORDER), audit.tuning.scratch_rows):
        ids, stamps = array([row[0] for row in rows]), array([row[1] for row in rows])
        stateless = array([event_id for event_id, stamp, *_ in rows if stamp is None])
        # `cancel` takes a pending event above read_up_to for one that no relay has read, and would answer that it will
        # not be published. These may have been in Kafka already, so read_up_to is raised past them.
        _, stamped, *_ = audit.connection.run(f"{_QUEUE};{RAISE_READ_UP_TO}", all=ids, stamps=stamps, ids=stateless)
        audit.scratch.many("UPDATE resend SET new_stamp = ? WHERE id = ?", stamped)
        done, queued = done + len(rows), queued + len(stamped)
        progress(done, audit.report.repair.events)
    return queued


def _whole_keys(rows: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Pages that split no key, since each page commits by itself.

    If a repair stopped within a key, the next could take the rest of its events for ones that compaction had replaced.
    """
    page: list[Any] = []
    for row in rows:
        is_same_key = page and row[3] is not None and row[2:] == page[-1][2:]
        if len(page) >= (LONGEST_PAGE if is_same_key else size):
            yield page
            page = []
        page.append(row)
    if page:
        yield page


def find_unordered_keys(audit: AuditContext) -> None:
    """The tables are read in the order that events pass through them, so one that moves on meanwhile is still met."""
    topics = {topic for (topic,) in audit.scratch.run("SELECT DISTINCT topic FROM resend")}
    for rows in chain(tables.held_pages(audit), tables.pending_pages(audit)):
        _note_unsent(audit, [row for row in rows if row[0] in topics])
    now = tables.now(audit.connection)
    for rows in tables.sent_pages(audit, audit.began, now):
        audit.scratch.insert("later", [(*row[:3], row[5]) for row in rows if row[0] in topics])
    repair = audit.report.repair
    for topic, key in audit.scratch.run(_UNORDERED, now=now):
        repair.unordered_keys += 1
        if len(repair.keys) < audit.report.limit:
            repair.keys.append({"topic": topic, "key": shown(key)})


def _note_unsent(audit: AuditContext, rows: list[Any]) -> None:
    keys = audit.connection.read(_KEYS, ids=array([row[1] for row in rows]))
    audit.scratch.insert("later", [(*row, key) for row, (key,) in zip(rows, keys, strict=True)])
