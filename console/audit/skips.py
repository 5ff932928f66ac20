"""What a consumer has left out on purpose, by its `start` or by a forward seek."""

from outbox.console.audit.context import AuditContext

_SKIPPED = """
SELECT kafka_partition, lower(span), upper(span) FROM {schema}.positions, unnest(skipped) AS span
WHERE consumer = %(consumer)s AND topic = %(topic)s"""

# Once a partition has a position, that says which offsets were skipped. Partitions that were added later skip nothing.
_NOT_BEGUN = """
SELECT number, (date_part('epoch', start_at) * 1e6)::bigint
FROM {schema}.starts AS it, generate_series(0, partitions - 1) AS number
WHERE consumer = %(consumer)s AND topic = %(topic)s AND start_at IS NOT NULL AND NOT EXISTS (
    SELECT FROM {schema}.positions WHERE (consumer, topic, kafka_partition) = (it.consumer, it.topic, number)
)"""


class Skips:
    """Of one consumer and topic. Each `read` adds to the last, so a seek during the audit hides no earlier skip."""

    def __init__(self, audit: AuditContext, consumer: str, topic: str) -> None:
        self._connection, self._names = audit.connection, {"consumer": consumer, "topic": topic}
        self._spans: dict[int, set[range]] = {}
        self._starts: dict[int, int] = {}
        self.read()

    def read(self) -> None:
        self._starts |= dict(self._connection.read(_NOT_BEGUN, **self._names))
        for partition, first, end in self._connection.read(_SKIPPED, **self._names):
            self._spans.setdefault(partition, set()).add(range(first, end))

    def cover(self, partition: int, offset: int, published_at: int) -> bool:
        """The time is in microseconds since 1970."""
        is_before_start = partition in self._starts and published_at < self._starts[partition]
        return is_before_start or any(offset in span for span in self._spans.get(partition, ()))
