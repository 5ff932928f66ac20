"""A Django handler, beside the consumer that a Django team writes for itself. Both make one ORM insert an event."""

from functools import partial

from benchmarks.case import Case
from benchmarks.consuming import consume

OURS, KEYS = ("django_handler", 10_000), 10_000


def _race(against: str, peer: str) -> Case:
    return Case("A Django `@handler`", against, "events/s", partial(consume, OURS, (peer, 10_000), KEYS))


CASES = {
    "handler_django": _race("a Django consumer with an inbox, on 8 threads", "django_threads"),
    "handler_django_serial": _race("the same on one thread", "django_serial"),
}
