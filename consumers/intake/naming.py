"""Find the name that a starting consumer's rows are stored under, even if a restore has lost its rename."""

import logging
from concurrent.futures import Future, wait
from contextlib import closing

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from outbox.consumers.intake.logs import PATIENCE_SECONDS
from outbox.consumers.storage import actions, names
from outbox.consumers.storage.store import Store, is_outage
from outbox.kafka import clients
from outbox.kafka.commits import read_commit
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

ANSWER_SECONDS = 15.0  # a new client must first connect, log in and find the group's coordinator
_NO_ANSWER = {
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
}


def resolve(store: Store, settings: Settings, name: str, topics: list[str]) -> str:
    """A name that is new is taken from now on, so that no rename can give it to another consumer."""
    others = names.possible_former_names(store.rows, name, topics)
    former = _group_last_read_as(name, others, topics[0], settings) if others else None
    with store.statements() as rows:
        if names.owner_of(rows, name) is None and former:
            names.give(rows, name, former)
            actions.record(rows, "rename", who=None, consumer=former, to=name, reason="found in Kafka after a restore")
            log.warning("The database had lost the renaming of consumer %r to %r. It is stored again.", former, name)
        return names.take(rows, name)


def may_pass(error: BaseException) -> bool:
    """Whether an error of `resolve` will pass by itself."""
    return not error.args[0].fatal() if isinstance(error, KafkaException) else is_outage(error)


def _group_last_read_as(name: str, groups: list[str], topic: str, settings: Settings) -> str | None:
    """Raises while no broker answers. A group that this login may not see cannot be the one that it has read as."""
    with closing(clients.offset_reader(settings, name)) as reader:
        reader.list_topics(topic, timeout=PATIENCE_SECONDS)
    admin = clients.client(AdminClient, settings, defaults={"client.id": "outbox-consumer"}, fixed={})
    asked = [ConsumerGroupTopicPartitions(group) for group in groups]
    answers = [admin.list_consumer_group_offsets([it], request_timeout=ANSWER_SECONDS)[it.group_id] for it in asked]
    wait(answers)  # the client must outlive its requests
    for group, answer in zip(groups, answers, strict=True):
        if was_last_read_as(name, answer):
            return group
    return None


def was_last_read_as(name: str, offsets: Future[ConsumerGroupTopicPartitions]) -> bool:
    """Raises if the group could not answer for now. To take that for a no would handle every event again."""
    try:
        partitions = offsets.result().topic_partitions or ()
    except KafkaException as error:
        if error.args[0].code() in _NO_ANSWER:
            raise
        return False
    return any((commit := read_commit(it)) and commit.name == name for it in partitions)
