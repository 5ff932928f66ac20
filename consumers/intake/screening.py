"""After something has gone back, take out the events that must not simply be handled, and prepare those to rerun."""

import logging
from datetime import UTC, datetime, timedelta
from uuid import UUID

from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage import positions, reruns
from outbox.consumers.storage.parked import POSSIBLE_DUPLICATE, ParkedEvents, Reason
from outbox.consumers.storage.store import Store
from outbox.pacing import LogThrottle

log = logging.getLogger("outbox.consumers")

IDEMPOTENCY_LASTS = timedelta(hours=1)  # providers forget an idempotency key, and the strictest do so this soon
CLOCKS_DIFFER = timedelta(minutes=5)

_LOST_TRANSACTION = Reason(
    "LostTransaction",
    "This database published the event, and has since lost the transaction that recorded it, in a restore or a "
    "failover. Discard it, or replay it once you have put back the change that it tells of.",
)
_CALL_MAY_BE_LOST = Reason(
    POSSIBLE_DUPLICATE,
    "The group's offset had passed this event, but this database has no record of its call, as after a restore. It is "
    "too old to count on its idempotency key. Discard it if the call was made, and replay it if it was not.",
)


class Screening:
    def __init__(self, consumer: str, routes: Routes, store: Store) -> None:
        self._routes = routes
        self._consumer, self._store, self._parked = consumer, store, ParkedEvents(store, consumer)
        self._throttle = LogThrottle(3)

    def screen(self, assignment: Assignment, deliveries: list[Delivery]) -> tuple[list[Delivery], int]:
        """Returns those that go on to their handlers, and how many of the others have become dead letters."""
        rerun = self._prepare_rerun(assignment, deliveries)
        deliveries = self._without_known_by_header(assignment, deliveries, rerun)
        lost = self._lost(assignment, deliveries)
        position = assignment.stored
        is_rereading = position.next_offset < max(position.reread_until, position.group_offset)
        if not (lost or is_rereading or assignment.read_back):
            return deliveries, 0
        kept, too_old = [], datetime.now(UTC) - IDEMPOTENCY_LASTS
        letters: dict[Reason, list[Envelope]] = {_LOST_TRANSACTION: [], _CALL_MAY_BE_LOST: []}
        forgotten = []
        for delivery in deliveries:
            it, pruned_up_to = delivery.envelope, assignment.database.pruned_up_to
            was_passed = it.offset < position.group_offset
            if it.id in lost:
                letters[_LOST_TRANSACTION].append(it)
            elif it.offset < position.reread_until and pruned_up_to and it.event_time <= pruned_up_to:
                forgotten.append(it)
            elif was_passed and not delivery.handler.is_transactional and it.event_time < too_old:
                letters[_CALL_MAY_BE_LOST].append(it)
            else:
                kept.append(delivery)
        dead = sum(self._set_aside(assignment, envelopes, reason) for reason, envelopes in letters.items() if envelopes)
        assignment.leave_out(forgotten)
        return kept, dead

    def screen_parked(self, partition: PartitionName, partitions_in_topic: int, instance: str) -> None:
        """A restore has brought back parked events, and any of them may have had its external call since."""
        old = self._parked.to_be_called(partition, partitions_in_topic, datetime.now(UTC) - IDEMPOTENCY_LASTS)
        handlers = {kind: self._routes.for_type(partition[0], kind) for kind in {row.type for row in old}}
        if rows := [row for row in old if (handler := handlers[row.type]) and not handler.is_transactional]:
            self._parked.give_up(rows, _CALL_MAY_BE_LOST, instance)
            self._log(_CALL_MAY_BE_LOST)

    def _prepare_rerun(self, assignment: Assignment, deliveries: list[Delivery]) -> range:
        """Make those that a seek has asked for again look new, and return the offsets that it has asked for."""
        rerun, pruned_up_to = assignment.stored.rerun, assignment.database.pruned_up_to
        if not (rerun and (asked := [each for each in deliveries if each.envelope.offset in rerun.offsets])):
            return range(0)
        # An external call must not be made after its deadline, so such an event stays processed.
        now = datetime.now(UTC)
        asked = [each for each in asked if each.handler.is_transactional or (each.envelope.deadline or now) >= now]
        with self._store.statements(assignment.partition.instance) as rows:
            erased = reruns.erased(rows, [each.envelope for each in asked])
            asked = [each for each in asked if each.envelope.offset not in erased]
            had_run = reruns.forget(rows, self._consumer, rerun, [each.envelope for each in asked])
        for each in asked:
            it = each.envelope
            may_have_run = it.offset in had_run or (pruned_up_to and it.event_time <= pruned_up_to)
            if may_have_run and each.handler.is_transactional:
                it.deadline = None  # it has met that, and what is being rebuilt needs it
            # It is due from the seek on. With its old time, the claim would doubt it wherever history is pruned.
            it.event_time = max(it.event_time, rerun.asked_at)
        return rerun.offsets

    def _without_known_by_header(
        self, assignment: Assignment, deliveries: list[Delivery], rerun: range
    ) -> list[Delivery]:
        """ignore_id_header gives a message another identity, under which a rewind would handle it a second time."""
        if not (deliveries and deliveries[0].envelope.ignore_id_header):
            return deliveries
        taken_over = assignment.database.now + CLOCKS_DIFFER  # no other process has read a later message
        earlier = [it for each in deliveries if (it := each.envelope).is_from_debezium and it.time < taken_over]
        earlier = [it for it in earlier if it.offset not in rerun]
        known = self._parked.known_by_header(earlier) if earlier else ()
        return [each for each in deliveries if each.envelope.offset not in known]

    def _lost(self, assignment: Assignment, deliveries: list[Delivery]) -> set[str]:
        """Only what this database published before its last restart can be lost, so usually nothing is asked."""
        current = assignment.database.origin.encode()
        ours = current[: current.index(b".") + 1]
        envelopes = [each.envelope for each in deliveries]
        earlier = [it for it in envelopes if it.origin != current and it.origin.startswith(ours) and _is_uuid(it.id)]
        if not earlier:
            return set()
        with self._store.statements(assignment.partition.instance) as rows:
            return positions.lost_events(rows, earlier)

    def _set_aside(self, assignment: Assignment, envelopes: list[Envelope], reason: Reason) -> int:
        dead = self._parked.set_aside(envelopes, reason, assignment.partition.instance)
        if dead:
            self._log(reason)
        return dead

    def _log(self, reason: Reason) -> None:
        if self._throttle.allows(reason):
            message = "Consumer %r has gone back, and has set events aside. See `outbox dead list --error %s`."
            log.error(message, self._consumer, reason.error_class)


def _is_uuid(text: str) -> bool:
    try:
        return str(UUID(text)) == text
    except ValueError:
        return False
