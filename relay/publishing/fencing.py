"""Get transactional producers, and shut out those of earlier relays.

When a producer initialises a transactional id, Kafka aborts that id's open transaction and refuses every producer that
had the id before. So each producer's id is stored in the database before it writes, and a new relay initialises every
id that it finds there before it writes itself. That ends transactions that would hide our messages from their readers,
and stops a relay that still finds its lease in a primary that has been replaced.

Each producer has a new, random id. One that is shared would be unusable for as long as any partition of its last
transaction is unavailable, and a copy of the database would share it too.
"""

import logging

from confluent_kafka import KafkaError, KafkaException

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.chunk import Route
from outbox.relay.lease import Lease, LeaseLost
from outbox.relay.publishing.producer import usual_route
from outbox.relay.publishing.transactional import ID_PREFIX, TransactionalProducer
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

_DENIED = {KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED}

# The lock keeps the next relay from taking the lease, and so from looking for ids, until this one is there.
_STORE = """
INSERT INTO {schema}.transactional_ids (id, term)
SELECT %(id)s, term FROM {schema}.lease WHERE term = %(term)s FOR SHARE
RETURNING true"""
# A deposed relay gets none, or it would fence its successor.
_EARLIER = """
SELECT id FROM {schema}.transactional_ids
WHERE term <> %(term)s AND EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s)"""
_FORGET = "DELETE FROM {schema}.transactional_ids WHERE id = %(id)s"


def store_id(connection: DatabaseConnection, lease: Lease, name: str) -> None:
    """Only after it is initialised. Otherwise a frozen relay could wake and take back an id that has been fenced."""
    if not connection.scalar(_STORE, id=name, term=lease.term):
        raise LeaseLost


def earlier_ids(connection: DatabaseConnection, lease: Lease) -> list[str]:
    return [name for (name,) in connection.rows(_EARLIER, term=lease.term)]


class Fencing:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._state, self._connection = state, connection
        self._earlier_ids = earlier_ids(connection, state.lease)  # those that are still to be fenced
        self.producers: dict[Route, TransactionalProducer] = {}

    def fence_earlier_relays(self) -> None:
        """Kafka refuses the old producer at once, but answers only when all of its transaction's partitions are up.

        So each id gets a limited time. That is safe, since a deposed relay commits nothing that follows our messages.
        """
        self._earlier_ids = [name for name in self._earlier_ids if not self._fence(name)]

    def start(self, route: Route, topics: set[str]) -> None:
        """Get that route a producer that may write. While Kafka will give none, the topics are sent unfenced."""
        state, buffer, progress = self._state, self._state.buffer, self._state.progress
        buffer.note_trouble(topics, "Kafka has not yet given the relay a transactional producer")
        while (reason := self._try_to_start(route)) and not state.threads.ended.is_set():
            state.lease.confirm(self._connection)  # a successor may have written meanwhile
            if reason != progress.no_transactions:
                log.warning("Publishing without fencing: %s.", reason)
            progress.no_transactions = reason
            buffer.allow_fencing(False)
            progress.liveness.rest()
            state.threads.ended.wait(state.tuning.retry_fencing_every)
        progress.no_transactions = None
        buffer.allow_fencing(True)
        self.fence_earlier_relays()  # again, since Kafka may have been out of reach
        self._earlier_ids = []  # any that are left stay stored, for the next relay to try

    def discard(self, producer: TransactionalProducer) -> None:
        """It will never commit, so nobody has to fence its id."""
        self.producers.pop(producer.route).discard()
        self._connection.rows(_FORGET, id=producer.name)

    def _fence(self, name: str) -> bool:
        state, keep_waiting = self._state, self._state.waiting_for(self._state.tuning.fencing_patience)
        while keep_waiting():
            producer = TransactionalProducer(state.settings, usual_route(state.settings), name)
            try:
                producer.initialise(keep_waiting)
                self._connection.rows(_FORGET, id=name)
                return True
            except KafkaException as raised:
                if raised.args[0].code() in _DENIED or state.threads.ended.wait(0.1):
                    break
            finally:
                producer.discard()
        return False

    def _try_to_start(self, route: Route) -> str | None:
        """Returns why not. While no broker answers it keeps waiting, since that says nothing about transactions."""
        state, producer = self._state, TransactionalProducer(self._state.settings, route)
        is_patient = state.waiting_for(state.tuning.transactions_patience)

        def keep_waiting() -> bool:
            nonlocal is_patient
            if state.progress.unreachable:
                is_patient = state.waiting_for(state.tuning.transactions_patience)
            return is_patient()

        try:
            producer.initialise(keep_waiting)
        except KafkaException as raised:
            producer.discard()
            if raised.args[0].code() in _DENIED:
                return f"the relay's login needs Write on the TransactionalId prefix {ID_PREFIX}"
            return (
                f"Kafka does not start transactions ({raised.args[0].name()}). Check that it has as many brokers as "
                "its transaction.state.log.replication.factor"
            )
        self.producers[route] = producer
        store_id(self._connection, state.lease, producer.name)
        return None
