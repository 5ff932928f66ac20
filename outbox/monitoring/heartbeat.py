"""What a relay or a consumer tells the database about itself, for the snapshot and their history."""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from outbox.db.database import Rows
from outbox.pacing import Pacer

EVERY = 2.0
SILENT_AFTER = 10.0
BUCKET_SECONDS = 10
# A relay also notes the oldest unsent event. While an old transaction keeps vacuum from removing dead rows, finding it
# means reading past all of them, so that query gets at most this share of the time.
SAMPLING_SHARE = 0.002

_BEAT = """
WITH seen AS (
    INSERT INTO {schema}.processes (name, consumer, stopped, report)
    VALUES (%(name)s, %(consumer)s, %(stopped)s, %(report)s::jsonb)
    ON CONFLICT (name) DO UPDATE SET seen_at = now(), stopped = excluded.stopped, report = excluded.report
)
INSERT INTO {schema}.activity AS known (began_at, process, sent, processed, failures, oldest_unsent_at, unsent_for)
SELECT date_bin(make_interval(secs => %(bucket)s), now(), 'epoch'), %(name)s, %(sent)s, %(processed)s,
       %(failures)s, %(oldest)s::timestamptz, now() - %(oldest)s::timestamptz
WHERE %(is_news)s
ON CONFLICT (began_at, process) DO UPDATE
SET sent = known.sent + excluded.sent, processed = known.processed + excluded.processed,
    failures = known.failures + excluded.failures, unsent_for = greatest(known.unsent_for, excluded.unsent_for),
    oldest_unsent_at = least(known.oldest_unsent_at, excluded.oldest_unsent_at)"""

# Since when the oldest unsent event has waited, or null. A delayed one counts from its due time.
OLDEST_UNSENT = """
SELECT least(
    (SELECT since FROM {schema}.oldest_unsent), (SELECT min(due_at) FROM {schema}.scheduled WHERE due_at <= now())
)"""


class Totals(NamedTuple):
    """Counts since the service started. Each heartbeat stores what they have gained since the last."""

    sent: int = 0
    processed: int = 0
    failures: int = 0


class Heartbeat:
    def __init__(
        self, name: str, consumer: str | None, totals: Callable[[], Totals], report: Callable[[], object]
    ) -> None:
        self._name, self._consumer, self._totals, self._report = name, consumer, totals, report
        self._reported = totals()
        self._sampling = Pacer(0, share=SAMPLING_SHARE, longest=60)
        self._beat_at = float("-inf")

    @property
    def is_heard(self) -> bool:
        """Whether a heartbeat has reached the database lately."""
        return time.monotonic() - self._beat_at < SILENT_AFTER

    def beat(self, rows: Rows, *, stopped: bool = False) -> None:
        totals, oldest = self._totals(), self._oldest_unsent(rows)
        news = Totals(*(now - before for now, before in zip(totals, self._reported, strict=True)))
        rows(
            _BEAT,
            name=self._name,
            consumer=self._consumer,
            stopped=stopped,
            report=msgspec.json.encode(self._report()).decode(),
            bucket=BUCKET_SECONDS,
            oldest=oldest,
            is_news=bool(oldest or any(news)),
            **news._asdict(),
        )
        self._reported, self._beat_at = totals, time.monotonic()

    def _oldest_unsent(self, rows: Rows) -> object:
        if self._consumer or not self._sampling.is_due():
            return None
        with self._sampling.timing():
            return rows(OLDEST_UNSENT)[0][0]
