"""Carry an OpenTelemetry trace from `record()` to the handler, in the event's headers.

Nothing is imported or done unless the application has set up a tracer provider.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from outbox.imports import is_instance

_API = "opentelemetry.trace"

Carrier = Mapping[str, str]
Attributes = Mapping[str, str | int]


def is_on() -> bool:
    provider = getattr(sys.modules.get(_API), "get_tracer_provider", None)
    return provider is not None and not is_instance(provider(), _API, "ProxyTracerProvider", "NoOpTracerProvider")


@contextmanager
def recording(topic: str | None, count: int) -> Iterator[Carrier]:
    """Open a span for a call that records `count` events, and yield the headers that carry it to their handlers."""
    from opentelemetry import propagate, trace

    attributes = {"messaging.batch.message_count": count} if count > 1 else {}
    with _span("create", topic, attributes, kind=trace.SpanKind.PRODUCER):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield headers


@contextmanager
def handling(topic: str, carriers: Sequence[Carrier], attributes: Attributes) -> Iterator[None]:
    """A span has one parent, so one event's span continues its trace, and a batch's links to its events' traces."""
    from opentelemetry import context, propagate, trace

    contexts = [propagate.extract(carrier, context.Context()) for carrier in carriers]
    parents = [trace.get_current_span(each).get_span_context() for each in contexts]
    links = [trace.Link(parent) for parent in parents if parent.is_valid and len(parents) > 1]
    token = context.attach(contexts[0] if len(contexts) == 1 else context.Context())
    try:
        with _span("process", topic, attributes, kind=trace.SpanKind.CONSUMER, links=links):
            yield
    finally:
        context.detach(token)


@contextmanager
def _span(operation: str, topic: str | None, attributes: Attributes, **options: Any) -> Iterator[None]:
    """A span that records only an error's class, since the error's message can quote the payload."""
    from opentelemetry import trace

    common = {"messaging.system": "kafka", "messaging.operation.name": operation, "messaging.operation.type": operation}
    with trace.get_tracer("outbox").start_as_current_span(
        f"{operation} {topic}" if topic else operation,
        attributes={**common, **({"messaging.destination.name": topic} if topic else {}), **attributes},
        record_exception=False,
        set_status_on_exception=False,
        **options,
    ) as span:
        try:
            yield
        except BaseException as error:
            span.set_status(trace.StatusCode.ERROR)
            span.set_attribute("error.type", type(error).__name__)
            raise
