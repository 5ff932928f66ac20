"""Throughput, failures and the backlog's age over the last day, from the processes' heartbeats."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from outbox.db.connection import DatabaseConnection
from outbox.monitoring.heartbeat import BUCKET_SECONDS, OLDEST_UNSENT
from outbox.settings import Settings

POINTS = 120

# Only a running relay samples the backlog's age. But an event that a later sample found unsent had been so ever since
# it was recorded, so the later samples give the age for the times when no relay ran.
_HISTORY = """
WITH slots AS (
    SELECT began_at, least(began_at + %(step)s, now()) AS ended_at
    FROM generate_series(date_bin(%(step)s, now() - %(span)s, 'epoch'), now(), %(step)s) AS began_at
), summed AS (
    SELECT date_bin(%(step)s, began_at, 'epoch') AS began_at, sum(sent) AS sent, sum(processed) AS processed,
           sum(failures) AS failures, min(oldest_unsent_at) AS oldest,
           max(unsent_for) AS age
    FROM {schema}.activity WHERE began_at >= (SELECT min(began_at) FROM slots) GROUP BY 1
)
SELECT ended_at, date_part('epoch', ended_at - began_at) AS length, sent::float8, processed::float8, failures::float8,
       date_part('epoch', greatest(
           '0', age, ended_at - least(%(oldest)s::timestamptz, min(oldest) OVER later)
       )) AS age
FROM slots LEFT JOIN summed USING (began_at)
WINDOW later AS (ORDER BY began_at DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) ORDER BY began_at"""


@dataclass(frozen=True)
class Point:
    """The rates are per second, over the step that ends `at`."""

    at: datetime
    sent: float
    processed: float
    failures: float
    oldest_unsent_seconds: float


def history(settings: Settings, span: timedelta) -> list[Point]:
    bucket = timedelta(seconds=BUCKET_SECONDS)
    step = bucket * math.ceil(span / POINTS / bucket)
    with DatabaseConnection.for_tool(settings) as connection:
        [(oldest,)] = connection.rows(OLDEST_UNSENT)
        rows = connection.rows(_HISTORY, span=span, step=step, oldest=oldest)
    if rows[-1].length < step.total_seconds() / 2:  # too young for its rates to mean much
        rows.pop()
    return list(map(_point, rows))


def _point(row: Any) -> Point:
    sent, processed, failures = ((n or 0) / row.length for n in (row.sent, row.processed, row.failures))
    return Point(row.ended_at, sent, processed, failures, row.age)
