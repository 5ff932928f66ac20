"""Kafka as a test sees it: plain clients that share no code with the package."""

import secrets
from contextlib import closing, suppress

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from tests.support.waiting import wait_until


class Topics:
    def __init__(self, bootstrap_servers):
        self._config = {"bootstrap.servers": bootstrap_servers, "log_level": 2}
        self.bootstrap_servers, self.admin = bootstrap_servers, AdminClient(self._config)

    def create(self, partitions=1, config=None, *, name=None, **options):
        """Return the name of a new topic, once every partition has a leader."""
        name = name or f"t-{secrets.token_hex(5)}"
        self.admin.create_topics([NewTopic(name, partitions, config=config or {}, **options)])[name].result(30)
        wait_until(lambda: (found := self._partitions(name)) and all(each.leader >= 0 for each in found.values()))
        return name

    def alter(self, topic, config):
        """Change the topic's properties, and wait until the broker has them."""
        entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in config.items()]
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        self.admin.incremental_alter_configs([resource])[resource].result(30)

        def applied():
            found = self.admin.describe_configs([resource])[resource].result(30)
            return all(found[name].value == value for name, value in config.items())

        wait_until(applied)

    def add_partitions(self, topic, total):
        self.admin.create_partitions([NewPartitions(topic, total)])[topic].result(30)
        wait_until(lambda: sum(each.leader >= 0 for each in self._partitions(topic).values()) == total)

    def recreate(self, topic, partitions=1, config=None):
        def created():
            with suppress(KafkaException):  # the old one is still being deleted
                return self.create(partitions, config, name=topic)

        self.admin.delete_topics([topic])[topic].result(30)
        wait_until(created)

    def remove_below(self, topic, offset, partition=0):
        """What retention does."""
        [done] = self.admin.delete_records([TopicPartition(topic, partition, offset)]).values()
        done.result(30)

    def send(self, topic, messages):
        """Produce dictionaries of `value`, `key`, `headers` and `partition`, as another service would."""
        errors = []
        producer = Producer(self._config | {"max.in.flight": 1, "partitioner": "murmur2_random"})
        for message in messages:
            producer.produce(topic, on_delivery=lambda error, _: error and errors.append(error), **message)
        assert producer.flush(60) == 0
        assert not errors

    def read(self, topic):
        """Every committed message that the topic has now, each partition's in order."""
        with closing(self._consumer("reader")) as consumer:
            partitions = [TopicPartition(topic, number, OFFSET_BEGINNING) for number in self._partitions(topic)]
            unread, messages = {each.partition for each in partitions}, []
            ends = {each.partition: consumer.get_watermark_offsets(each, timeout=30)[1] for each in partitions}
            consumer.assign(partitions)

            def complete():
                while unread and (batch := consumer.consume(10_000, 0.01)):
                    messages.extend(message for message in batch if not message.error())
                    at_end = (it for it in batch if it.error() and it.error().code() == KafkaError._PARTITION_EOF)
                    unread.difference_update(it.partition() for it in at_end if it.offset() >= ends[it.partition()])
                return not unread

            wait_until(complete, 300)
            return messages

    def ends(self, topic):
        """The offset that each partition's next message will have."""
        with closing(self._consumer("reader")) as consumer:
            partitions = [TopicPartition(topic, number) for number in sorted(self._partitions(topic))]
            return [consumer.get_watermark_offsets(partition, timeout=30)[1] for partition in partitions]

    def committed(self, group, topic):
        """The group's offset in each partition, or None where it has none."""
        with closing(self._consumer(group)) as consumer:
            partitions = [TopicPartition(topic, number) for number in sorted(self._partitions(topic))]
            return [each.offset if each.offset >= 0 else None for each in consumer.committed(partitions, timeout=30)]

    def _partitions(self, topic):
        found = self.admin.list_topics(timeout=30).topics.get(topic)  # naming the topic here would create it
        return found.partitions if found else {}

    def _consumer(self, group):
        tuning = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10, "enable.partition.eof": True}
        return Consumer(self._config | tuning | {"group.id": group, "enable.auto.commit": False})


def last_segment(kafka, topic, partition):
    """The file at the end of a partition's log. A test may shorten it while the broker is stopped."""
    return max((kafka._nodes[0]._workspace.path / "data" / f"{topic}-{partition}").glob("*.log"))
