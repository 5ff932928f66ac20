"""The questions that the relay asks Kafka about its topics."""

from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec  # type: ignore[attr-defined]

from outbox.kafka import clients, topics
from outbox.settings import Settings

PATIENCE_SECONDS = 3.0


class TopicConfig(NamedTuple):
    is_compacted: bool
    max_message_bytes: int


class Description(NamedTuple):
    partitions: int
    config: TopicConfig | KafkaError
    topic_id: str | None = None
    leaderless: frozenset[int] = frozenset()


_UNLIMITED = 2**31
_NO_CONTROLLER = KafkaError(KafkaError.NOT_CONTROLLER)


class Cluster:
    def __init__(self, settings: Settings) -> None:
        fixed = {"logger": clients.SILENT}  # the producer logs the same complaints
        defaults = {"client.id": "outbox-relay"}
        self._admin = clients.client(AdminClient, settings, defaults=defaults, fixed=fixed)

    def describe(self, names: list[str]) -> dict[str, Description | KafkaError]:
        """Raises KafkaException if no broker answers. A broker that creates topics on demand creates these."""
        self._admin.poll(0)  # which renews its login
        cluster = self._admin.list_topics(names[0], timeout=PATIENCE_SECONDS)
        if cluster.controller_id not in cluster.brokers:  # the other requests wait for one to be named
            is_mock = str(cluster.cluster_id).startswith("mockCluster")  # librdkafka's, which never compacts
            config = TopicConfig(is_compacted=False, max_message_bytes=_UNLIMITED) if is_mock else _NO_CONTROLLER
            return {name: self._from_metadata(name, config) for name in names}
        described = self._admin.describe_topics(TopicCollection(names), request_timeout=PATIENCE_SECONDS)
        resources = [ConfigResource("topic", name) for name in names]
        configs = self._admin.describe_configs(resources, request_timeout=PATIENCE_SECONDS)
        return {it.name: self._description(it.name, described[it.name], configs[it]) for it in resources}

    def ends(self, topic: str, partitions: Collection[int]) -> list[int]:
        """Each partition's next offset, counting messages of open transactions. Raises KafkaException."""
        return self._offsets(topic, partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def starts(self, topic: str, partitions: Collection[int]) -> list[int]:
        return self._offsets(topic, partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def _offsets(self, topic: str, partitions: Collection[int], which: OffsetSpec) -> list[int]:
        asked = {TopicPartition(topic, number): which for number in partitions}
        answers = topics.list_offsets(self._admin, asked, PATIENCE_SECONDS)
        return [answers[each].result().offset for each in asked]

    def _description(self, name: str, described: Future[Any], config: Future[Any]) -> Description | KafkaError:
        try:
            found = described.result()
        except KafkaException as raised:
            error: KafkaError = raised.args[0]
            if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                with suppress(KafkaException):
                    self._admin.list_topics(name, timeout=PATIENCE_SECONDS)  # only this request has it created
            return error
        leaderless = frozenset(each.id for each in found.partitions if each.leader is None or each.leader.id < 0)
        return Description(len(found.partitions), _config(config), topics.id_of(found), leaderless)

    def _from_metadata(self, name: str, config: TopicConfig | KafkaError) -> Description | KafkaError:
        found = self._admin.list_topics(name, timeout=PATIENCE_SECONDS).topics[name]
        return found.error or Description(len(found.partitions), config)


def _config(answer: Future[Any]) -> TopicConfig | KafkaError:
    """Some services that speak Kafka's protocol leave settings out."""
    try:
        values = {name: entry.value for name, entry in answer.result().items()}
    except KafkaException as raised:
        error: KafkaError = raised.args[0]
        return error
    policy, limit = values.get("cleanup.policy") or "", values.get("max.message.bytes") or _UNLIMITED
    return TopicConfig("compact" in policy, int(limit))
