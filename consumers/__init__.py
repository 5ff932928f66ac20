"""Handlers that are safe against redelivery, with ordered retries and dead letters.

An event's path, by sub-package:

1. `intake` reads it from Kafka, as an envelope (see `messages`).
2. `dispatch` keeps it until `scheduling` says that its key may run, and gives it to a worker thread in a job.
3. `processing` claims it and calls its handler, in one of the `transactions`. After a failure, see `retry.decide`.
4. `storage` has the claim, or parks the event. The retry loader in `dispatch` brings it back when it is due.

`service` puts these together and starts their threads.
"""

from outbox.consumers import dead_letters
from outbox.consumers.consumer import Consumer
from outbox.consumers.event import Event
from outbox.consumers.retry import PermanentError, RetryLater, RetryPolicy
from outbox.consumers.transactions.scope import independent

__all__ = ["Consumer", "Event", "PermanentError", "RetryLater", "RetryPolicy", "dead_letters", "independent"]
