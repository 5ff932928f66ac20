"""A topic's id, which tells it from an earlier topic of the same name."""

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient


def topic_id(admin: AdminClient, topic: str, timeout: float) -> str | None:
    """None if Kafka does not say."""
    try:
        found = admin.describe_topics(TopicCollection([topic]), request_timeout=timeout)[topic].result().topic_id
        return str(found) if found.get_least_significant_bits() else None  # it is zero before Kafka 2.8
    except KafkaException:
        return None
    finally:
        admin.poll(0)  # which writes its log
