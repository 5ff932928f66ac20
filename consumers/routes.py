"""Which handler an event goes to. Never two: they would share one row in processed_events."""

from collections.abc import Iterator

from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import Envelope
from outbox.errors import ConfigurationError


class Routes:
    def __init__(self) -> None:
        self._by_topic: dict[str, dict[str | None, Handler]] = {}

    def __iter__(self) -> Iterator[Handler]:
        return (handler for by_type in self._by_topic.values() for handler in by_type.values())

    @property
    def topics(self) -> list[str]:
        return list(self._by_topic)

    def add(self, handler: Handler) -> None:
        by_type = self._by_topic.setdefault(handler.topic, {})
        for other in by_type.values():
            if handler.type is None or other.type in (None, handler.type):
                raise ConfigurationError(
                    f"{other.name} and {handler.name} could both match one event of topic {handler.topic!r}. "
                    "Give each its own type=, or put one in another Consumer."
                )
        by_type[handler.type] = handler

    def find(self, envelope: Envelope) -> Handler | None:
        if envelope.fault:  # it could be of any type, so it must not pass as unmatched
            return next(iter(self._by_topic[envelope.topic].values()))
        return self.for_type(envelope.topic, envelope.type)

    def for_type(self, topic: str, type: str) -> Handler | None:
        by_type = self._by_topic[topic]
        return by_type.get(type) or by_type.get(None)
