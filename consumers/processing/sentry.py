"""Give Sentry the exception behind a dead letter, if the application uses Sentry.

Sentry turns a logged error into an issue, but our log line has no exception, whose message could quote the payload. So
every dead letter would fall into one issue, with no stack.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from outbox.consumers.scheduling.jobs import Job


@contextmanager
def reporting(consumer: str, job: Job, error: BaseException) -> Iterator[None]:
    """Send the error. What the block logs reaches the logs as usual, and is kept from Sentry."""
    if (sentry := sys.modules.get("sentry_sdk")) is None:
        yield
        return
    with ExitStack() as stack:
        with suppress(Exception):  # the dead letter is stored, and no version of Sentry may stop the consumer
            scope, envelope = stack.enter_context(sentry.new_scope()), job.deliveries[0].envelope
            tags = {
                "consumer": consumer,
                "handler": job.handler.name,
                "topic": envelope.topic,
                "event_id": envelope.id,
            }
            for name, value in tags.items():
                scope.set_tag(f"outbox.{name}", value)
            # A timeout's stack is the same whichever handler was slow.
            scope.fingerprint = ["{{ default }}", job.handler.name]
            sentry.capture_exception(error)
            scope.add_event_processor(lambda event, hint: None)
        yield
