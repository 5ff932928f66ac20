"""Calls into the Kafka client, which a tracing agent may have wrapped."""

import traceback
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

from outbox.errors import OutboxError


class ClientFailed(OutboxError):
    """Ends the relay. The call may or may not have taken the event, so nothing that this client says can be trusted."""

    def __init__(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f": {error}" if isinstance(error, TypeError) else ""  # that of another class could quote a payload
        super().__init__(
            f"The Kafka client raised {type(error).__name__} at {place.filename}:{place.lineno}{text}. The events are "
            "still pending. If a tracing agent wraps confluent_kafka, turn that off for the relay."
        )


class _KeptHeaders(dict[str, Any]):
    """A tracer may add headers. It may not replace the event's, such as the `traceparent` of the request behind it."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.setdefault(name, value)


def taking_positions(produce: Callable[..., None]) -> Callable[..., None]:
    """The client's `produce`, to be called with positional arguments: naming them costs a tenth of the relay's time.

    Tracing agents, such as ddtrace, wrap the method and find its arguments only by name. So a wrapper is given names.
    """
    if type(produce) is BuiltinMethodType:  # not isinstance, since a wrapper can claim the class of what it wraps
        return produce

    def by_name(topic: str, value: Any, key: Any, partition: int, report: Any, _: None, __: int, headers: Any) -> None:
        produce(topic, value=value, key=key, partition=partition, on_delivery=report, headers=_KeptHeaders(headers))

    return by_name
