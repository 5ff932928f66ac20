"""Handlers that are safe against redelivery, with ordered retries and dead letters.

An event's path: the `poller` reads it from Kafka into an `envelope`; the `scheduler` says when its key may run; a
`worker` makes an `attempt`, which `claims` it; what fails or must wait goes to `parking`, and comes back through
`retries` or stays among the `dead_letters`; `offsets` says how far Kafka may be told that the consumer has come.
"""

from outbox.consumers import dead_letters
from outbox.consumers.consumer import Consumer
from outbox.consumers.event import Event
from outbox.consumers.retry import PermanentError, RetryLater, RetryPolicy

__all__ = ["Consumer", "Event", "PermanentError", "RetryLater", "RetryPolicy", "dead_letters"]
