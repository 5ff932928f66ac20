"""Handlers that are safe against redelivery, with ordered retries and dead letters.

An event's path, by sub-package:

1. `intake` reads it from Kafka, as an envelope (see `messages`).
2. `dispatch` keeps it until `scheduling` says that its key may run, and gives it to a worker thread in a job.
3. `processing` opens one of the `transactions`, claims the event in it, calls the handler, and commits.
4. After a failure, `retry.decide` says what comes next. Usually the event is parked, and the retry loader in `dispatch`
   brings it back when it is due. All of the SQL for claims, parking and positions is in `storage`.
5. `intake` stores the partition's position once everything below it is processed or parked.

`service` puts these together and starts their threads.
"""

from outbox.consumers import controls, dead_letters
from outbox.consumers.consumer import Consumer
from outbox.consumers.event import Event
from outbox.consumers.retry import PermanentError, RetryLater, RetryPolicy
from outbox.consumers.transactions.scope import independent

__all__ = [
    "Consumer",
    "Event",
    "PermanentError",
    "RetryLater",
    "RetryPolicy",
    "controls",
    "dead_letters",
    "independent",
]
