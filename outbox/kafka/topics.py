"""A topic's id, which tells it from an earlier topic of the same name."""

from typing import Any

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient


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
