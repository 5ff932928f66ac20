"""Move the rows that Kafka has confirmed from the pending table to the sent batches."""

from bisect import bisect
from itertools import pairwise
from operator import attrgetter

from outbox.db.connection import DatabaseConnection, array
from outbox.relay.buffer.row import Row
from outbox.relay.lease import Lease

WIDEST_GAP = 4  # between two stamps of one span: up to here, walking on is cheaper than a new look-up
BATCH_ROWS = 100
SHARED_PREFIX = 10  # characters of the ids in a batch, as the table's check demands

# `moved` deletes each row by both stamp and event, because after a failover the stamp may belong to another event. It
# walks the index over spans of stamps, which costs a third as much as a look-up for each.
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
        SELECT found.ctid FROM unnest(%(lows)s::bigint[], %(highs)s::bigint[]) AS span (low, high), LATERAL (
            SELECT ctid FROM {schema}.pending
            WHERE stamp BETWEEN low AND high
              AND ((event_id, stamp) IN (SELECT unnest(ids), unnest(stamps) FROM given)) IS TRUE
            ORDER BY stamp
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


def mark(connection: DatabaseConnection, lease: Lease, rows: list[Row]) -> None:
    rows = sorted(rows, key=attrgetter("id"))
    ids, stamps = [row.id for row in rows], [row.stamp for row in rows]
    lows, highs = _spans(sorted(stamps))
    connection.often(
        _MARK,
        term=lease.term,
        ids=array(ids),
        stamps=array(stamps),
        partitions=array([row.partition for row in rows]),
        offsets=array([row.offset for row in rows]),
        overtaken=array([row.overtaken for row in rows]),
        ends=array(_batch_ends(ids)),
        lows=array(lows),
        highs=array(highs),
    )


def _spans(stamps: list[int]) -> tuple[list[int], list[int]]:
    """The first and the last of each stretch of the sorted stamps."""
    gaps = [(before, after) for before, after in pairwise(stamps) if after - before > WIDEST_GAP]
    return stamps[:1] + [after for _, after in gaps], [before for before, _ in gaps] + stamps[-1:]


def _batch_ends(ids: list[str]) -> list[int]:
    """0, and then where each batch of the sorted ids ends."""
    ends = [0]
    while (start := ends[-1]) < len(ids):
        ends.append(bisect(ids, ids[start][:SHARED_PREFIX] + "~", start, min(start + BATCH_ROWS, len(ids))))
    return ends
