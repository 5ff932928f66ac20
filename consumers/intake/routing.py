"""Turn a partition's messages into deliveries for the dispatcher, and account for those that get none."""

import logging

from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.intake.moved_keys import MovedKeys
from outbox.consumers.intake.screening import Screening
from outbox.consumers.intake.verifying import Fetched
from outbox.consumers.routes import AWAITED, Routes
from outbox.consumers.scheduling.delivery import Delivery
from outbox.pacing import LogThrottle
from outbox.wire import OldPlace

log = logging.getLogger("outbox.consumers")


class Router:
    def __init__(self, routes: Routes, moved_keys: MovedKeys, screening: Screening, dispatcher: Dispatcher) -> None:
        self._routes, self._moved_keys, self._screening, self._dispatcher = routes, moved_keys, screening, dispatcher
        self._throttle = LogThrottle(3600)

    def route(self, fetched: Fetched) -> bool:
        """Returns whether the client's next message follows on. If it raises, the partition has not moved on."""
        assignment, deliveries, unmatched = fetched.assignment, [], []
        awaited: tuple[OldPlace, ...] = ()
        for envelope in assignment.unskipped(fetched.envelopes):
            handler = self._routes.find(envelope)
            if assignment.read_back and not assignment.wants(envelope, has_handler=handler is not None):
                continue
            if not (handler or self._routes.is_handled_later(envelope)):
                unmatched.append(envelope)
            elif envelope.moved_from and (awaited := self._moved_keys.awaited(assignment, envelope, fetched.envelopes)):
                fetched = fetched.before(envelope)
                break
            else:
                deliveries.append(Delivery.of(envelope, handler or AWAITED, assignment.partition))
        deliveries, dead = self._screening.screen(assignment, deliveries)
        self._dispatcher.add(deliveries, unmatched=len(unmatched), dead=dead)
        for envelope in unmatched:
            assignment.pass_over(envelope)
        assignment.advance(fetched.envelopes[-1] if fetched.envelopes else None, fetched.end)
        assignment.awaited = awaited
        for kind in {envelope.type[:100] for envelope in unmatched}:
            if self._throttle.allows((topic := assignment.name[0], kind)):
                log.info("No handler matches type %r in topic %r. Such events are counted as unmatched.", kind, topic)
        return not fetched.is_cut_short
