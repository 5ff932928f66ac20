"""Move the rows that Kafka has confirmed from the pending table to the sent batches."""

from bisect import bisect
from itertools import chain
from operator import attrgetter

from outbox.db.connection import DatabaseConnection, array
from outbox.relay.buffer.chunk import Chunk
from outbox.relay.lease import Lease

BATCH_ROWS = 100
SHARED_PREFIX = 10  # characters of the ids in a batch, as the table's check demands

# `moved` deletes each row by both stamp and event, because after a failover the stamp may belong to another event. It
# walks the (topic, stamp) index over spans of stamps, which costs a third as much as a look-up for each. Only that
# index can serve the ORDER BY, since ANY, unlike =, hides from the planner that there is one topic.
# It locks the lease, so a deposed relay marks nothing. Its successor may already have sent a key's older event again,
# and must then send the newer one again too.
# `marked` has NULL for an event that was no longer pending. The INSERT cuts the arrays into batches at `ends`.
# The commit does not wait for the disk, because a mark that is lost in a crash costs only a duplicate.
_MARK = """
WITH given AS MATERIALIZED (
    SELECT %(ids)s::uuid[] AS ids, %(stamps)s::bigint[] AS stamps, %(partitions)s::integer[] AS partitions,
           %(offsets)s::bigint[] AS offsets, %(overtaken)s::boolean[] AS overtaken, %(ends)s::integer[] AS ends,
           set_config('synchronous_commit', 'off', true)
), moved AS (
    DELETE FROM {schema}.pending WHERE ctid = ANY (ARRAY(
        SELECT found.ctid
        FROM unnest(%(topics)s::text[], %(lows)s::bigint[], %(highs)s::bigint[]) AS span (topic, low, high), LATERAL (
            SELECT ctid FROM {schema}.pending
            WHERE topic = ANY (ARRAY[span.topic]) AND stamp BETWEEN low AND high
              AND ((event_id, stamp) IN (SELECT unnest(ids), unnest(stamps) FROM given)) IS TRUE
            ORDER BY topic, stamp
        ) AS found
    )) AND EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s FOR SHARE)
    RETURNING event_id
), marked AS MATERIALIZED (
    SELECT *, CASE WHEN cardinality(ids) = (SELECT count(*) FROM moved) THEN ids ELSE ARRAY(
        SELECT CASE WHEN id IN (SELECT event_id FROM moved) THEN id END FROM unnest(ids) AS id
    ) END AS moved_ids
    FROM given
)
INSERT INTO {schema}.sent_batches (first_id, last_id, event_ids, stamps, kafka_partitions, kafka_offsets, overtakings)
SELECT ids[low], ids[high], moved_ids[low:high],
       stamps[low:high], partitions[low:high], offsets[low:high], overtaken[low:high]
FROM marked, LATERAL (SELECT ends[n - 1] + 1, ends[n] FROM generate_series(2, cardinality(ends)) AS n) AS it (low, high)
WHERE cardinality(array_remove(moved_ids[low:high], NULL)) > 0"""


def mark(connection: DatabaseConnection, lease: Lease, chunks: list[Chunk]) -> None:
    rows = sorted(chain.from_iterable(chunk.rows for chunk in chunks), key=attrgetter("id"))
    ids = [row.id for row in rows]
    topics, lows, highs = _spans(chunks)
    connection.often(
        _MARK,
        term=lease.term,
        ids=array(ids),
        stamps=array([row.stamp for row in rows]),
        partitions=array([row.partition for row in rows]),
        offsets=array([row.offset for row in rows]),
        overtaken=array([row.overtaken for row in rows]),
        ends=array(_batch_ends(ids)),
        topics=array(topics),
        lows=array(lows),
        highs=array(highs),
    )


def _spans(chunks: list[Chunk]) -> tuple[list[str], list[int], list[int]]:
    """Each span's topic, first stamp and last. Chunks whose stamps interleave, as those of one page do, share one."""
    topics: list[str] = []
    lows: list[int] = []
    highs: list[int] = []
    for topic, low, high in sorted((chunk.topic, chunk.rows[0].stamp, chunk.rows[-1].stamp) for chunk in chunks):
        if topics[-1:] == [topic] and low <= highs[-1]:
            highs[-1] = max(highs[-1], high)
        else:
            topics.append(topic)
            lows.append(low)
            highs.append(high)
    return topics, lows, highs


def _batch_ends(ids: list[str]) -> list[int]:
    """0, and then where each batch of the sorted ids ends."""
    ends = [0]
    while (start := ends[-1]) < len(ids):
        ends.append(bisect(ids, ids[start][:SHARED_PREFIX] + "~", start, min(start + BATCH_ROWS, len(ids))))
    return ends
