"""What the consumers of an event's topic have done with it, including those that have no row for it."""

from collections import defaultdict
from typing import Literal

from outbox.db.database import Rows
from outbox.event_status import Status
from outbox.monitoring.subscriptions import matches

Absence = Literal["not handled yet", "no handler", "skipped", "no record"]

_SUBSCRIPTIONS = "SELECT consumer, topic, type FROM {schema}.subscriptions ORDER BY consumer"
_POSITIONS = "SELECT consumer, topic, kafka_partition, next_offset, skipped FROM {schema}.positions"
_PASSED_OVER = """
SELECT consumer, topic, kafka_partition, type, first_offset, last_offset FROM {schema}.unhandled_types"""

_WILL_BE_SENT = ("scheduled", "pending", "held", "dead", "sent")


class Subscribers:
    """Make it before reading the statuses.

    A position is stored after the rows that it covers. Read in that order, a consumer that is past an event and has no
    row for it will not get one.
    """

    def __init__(self, rows: Rows) -> None:
        self._types: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for consumer, topic, pattern in rows(_SUBSCRIPTIONS):
            self._types[topic][consumer].append(pattern)
        self._positions = {tuple(place): (offset, skipped) for *place, offset, skipped in rows(_POSITIONS)}
        self._passed_over = {tuple(place): range(first, last + 1) for *place, first, last in rows(_PASSED_OVER)}

    def absent(self, event: Status) -> dict[str, Absence]:
        """Why each consumer of the topic that is missing from the event's `consumers` is so."""
        if event.state not in _WILL_BE_SENT:
            return {}
        subscribed = self._types[event.topic].items()
        return {name: self._why(name, types, event) for name, types in subscribed if name not in event.consumers}

    def _why(self, consumer: str, types: list[str], event: Status) -> Absence:
        place = consumer, event.topic, event.partition
        if not any(matches(pattern, event.type) for pattern in types):
            return "no handler"
        next_offset, skipped = self._positions.get(place, (0, ()))
        if event.offset is None or event.offset >= next_offset:
            return "not handled yet"
        if any(event.offset in offsets for offsets in skipped):
            return "skipped"
        return "no handler" if event.offset in self._passed_over.get((*place, event.type), ()) else "no record"
