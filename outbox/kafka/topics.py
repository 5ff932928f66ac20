"""Ask for a topic's offsets, and for its id, which tells it from an earlier topic of the same name."""

from concurrent.futures import Future, wait
from typing import Any

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

# If the timeout of list_offsets passes while the call is still sending its request, librdkafka 2.16 frees that request
# under it, and the process aborts. So the call gets a timeout that no thread is held up for, and we do the waiting.
_OFFSETS_TIMEOUT_SECONDS = 60.0


def id_of(topic: Any) -> str | None:
    """From a topic's description."""
    return str(topic.topic_id) if topic.topic_id.get_least_significant_bits() else None  # it is zero before Kafka 2.8


def topic_id(admin: AdminClient, topic: str, timeout: float) -> str | None:
    """None if Kafka does not say."""
    try:
        return id_of(admin.describe_topics(TopicCollection([topic]), request_timeout=timeout)[topic].result())
    except KafkaException:
        return None
    finally:
        admin.poll(0)  # which writes its log


def list_offsets(
    admin: AdminClient, asked: dict[TopicPartition, Any], timeout: float
) -> dict[TopicPartition, Future[Any]]:
    """For each `OffsetSpec`, a future that is done. They count the messages of transactions that are still open."""
    options: dict[str, Any] = {
        "isolation_level": IsolationLevel.READ_UNCOMMITTED,
        "request_timeout": max(timeout, _OFFSETS_TIMEOUT_SECONDS),
    }
    answers = admin.list_offsets(asked, **options) if asked else {}
    late = wait(answers.values(), timeout).not_done
    timed_out: Future[Any] = Future()
    timed_out.set_exception(KafkaException(KafkaError(KafkaError._TIMED_OUT, "a partition's leader does not answer")))
    return {partition: timed_out if answer in late else answer for partition, answer in answers.items()}
