"""What each error from a producer is about, which decides who has to wait."""

from confluent_kafka import KafkaError

from outbox.relay.buffer.buffer import Blame, Failure
from outbox.relay.buffer.chunk import Chunk

_BLAMES = {
    KafkaError.MSG_SIZE_TOO_LARGE: Blame.SIZE,
    KafkaError.RECORD_LIST_TOO_LARGE: Blame.SIZE,
    KafkaError.INVALID_RECORD: Blame.EVENT,
    KafkaError.INVALID_MSG: Blame.EVENT,
    KafkaError._INVALID_DIFFERENT_RECORD: Blame.EVENT,
    # The producer has stopped, or has lost its transaction.
    KafkaError._FATAL: Blame.PRODUCER,
    KafkaError._STATE: Blame.PRODUCER,
    KafkaError._PURGE_QUEUE: Blame.PRODUCER,
    KafkaError._PURGE_INFLIGHT: Blame.PRODUCER,
    KafkaError._FENCED: Blame.PRODUCER,
    KafkaError.PRODUCER_FENCED: Blame.PRODUCER,
    KafkaError.INVALID_PRODUCER_EPOCH: Blame.PRODUCER,
    KafkaError.INVALID_PRODUCER_ID_MAPPING: Blame.PRODUCER,
    KafkaError.INVALID_TXN_STATE: Blame.PRODUCER,
    KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER: Blame.PRODUCER,
}


def failure(chunk: Chunk, error: KafkaError) -> Failure:
    """An error that we do not know is about the topic, whose events then wait. It never makes a dead letter."""
    return Failure(chunk, _BLAMES.get(error.code(), Blame.TOPIC), error.name(), error.str())
