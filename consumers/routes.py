"""Which handler an event goes to. Never two: they would share one row in processed_events."""

import re
from collections.abc import Iterator

from outbox.consumers import handlers
from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import Envelope
from outbox.errors import ConfigurationError
from outbox.monitoring.subscriptions import matches

# Takes the events that only a newer process has a handler for. It is never called: its events are parked, to wait.
AWAITED = handlers.build("batch", lambda events, session: None, "awaited", 500, {})

# What people write for a glob, a regular expression, SQL's LIKE, or the topics of AMQP and NATS.
_OTHER_PATTERN = re.compile(r"\*.|[?|]|^\^|(\.[#>+]|[%$])$|\{.*,.*\}|\[\w-\w\]", re.DOTALL)


class Routes:
    def __init__(self) -> None:
        self._by_topic: dict[str, dict[str, Handler]] = {}  # by type, where '' stands for all
        self._with_prefix: dict[str, list[Handler]] = {}
        self.of_later_processes: list[tuple[str, str]] = []  # topics and types. One thread replaces the list whole

    def __iter__(self) -> Iterator[Handler]:
        return (handler for by_type in self._by_topic.values() for handler in by_type.values())

    @property
    def topics(self) -> list[str]:
        return list(self._by_topic)

    def add(self, handler: Handler) -> None:
        pattern = handler.type or ""
        if _OTHER_PATTERN.search(pattern):
            raise ConfigurationError(
                f"Cannot register {handler.name}: type={pattern!r:.80} looks like a pattern, and the only one is a "
                'trailing *, as in "order.*". For several types, stack the decorator.'
            )
        by_type = self._by_topic.setdefault(handler.topic, {})
        for known, other in by_type.items():
            if matches(known, pattern.removesuffix("*")) or matches(pattern, known.removesuffix("*")):
                raise ConfigurationError(
                    f"{other.name} and {handler.name} could both match one event of topic {handler.topic!r}. "
                    "Give each its own type=, or put one in another Consumer."
                )
        by_type[pattern] = handler
        self._with_prefix[handler.topic] = [it for known, it in by_type.items() if known.endswith("*")]

    def find(self, envelope: Envelope) -> Handler | None:
        if envelope.fault:  # it could be of any type, so it must not pass as unmatched
            return next(iter(self._by_topic[envelope.topic].values()))
        return self.for_type(envelope.topic, envelope.type)

    def for_type(self, topic: str, type: str) -> Handler | None:
        by_type = self._by_topic[topic]
        if found := by_type.get(type) or by_type.get(""):
            return found
        return next((it for it in self._with_prefix[topic] if matches(it.type or "", type)), None)

    def is_handled_later(self, envelope: Envelope) -> bool:
        """Whether a process that started after this one has a handler for it, as happens during a deploy."""
        later = self.of_later_processes
        return any(topic == envelope.topic and matches(pattern, envelope.type) for topic, pattern in later)
