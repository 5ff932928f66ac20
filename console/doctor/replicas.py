"""Whether Kafka keeps what it has acknowledged when it loses a broker."""

import json
import shlex

from outbox.console.doctor.cluster import COPIES, COPIES_TO_ACKNOWLEDGE
from outbox.console.doctor.findings import Findings, failure, ok, warning
from outbox.console.doctor.installation import Installation
from outbox.console.doctor.topics import Properties, each_topic


def check(installation: Installation) -> Findings:
    if (brokers := len(installation.cluster.metadata.brokers)) < COPIES:
        problem = (
            "Kafka has one broker: losing its disk loses events that are marked sent."
            if brokers == 1
            else "Kafka has two brokers: losing one either stops writes or leaves a single copy."
        )
        yield warning(problem, f"In production, run at least {COPIES}.")
    yield from each_topic(installation, _copies, _health, _elections)
    yield ok(f"Every topic in use has {COPIES} copies in sync, and a write needs {COPIES_TO_ACKNOWLEDGE}.")


def _copies(installation: Installation, topic: str, properties: Properties) -> Findings:
    metadata, needed = installation.cluster.metadata, int(properties["min.insync.replicas"])
    copies = min(len(partition.replicas) for partition in metadata.topics[topic].partitions.values())
    if copies < (wanted := min(COPIES, len(metadata.brokers))):
        problem = f"{topic} has a replication factor of {copies}, on {len(metadata.brokers)} brokers."
        yield warning(problem, f"Give it {wanted} copies.", *_reassignment(installation, topic, wanted))
    if needed > copies:
        yield warning(
            f"{topic} has min.insync.replicas={needed} and a replication factor of {copies}. Kafka either refuses "
            "every write, or in newer versions settles for fewer copies.",
            "Add replicas, or ask for no more than it has.",
            installation.cluster.alter_command(topic, "min.insync.replicas", min(copies, COPIES_TO_ACKNOWLEDGE)),
        )
    elif needed < COPIES_TO_ACKNOWLEDGE <= copies:
        yield warning(
            f"{topic} has min.insync.replicas=1: an event can be marked sent while one broker alone has it.",
            f"Make a write need {COPIES_TO_ACKNOWLEDGE} copies. With fewer in sync, events then wait in PostgreSQL.",
            installation.cluster.alter_command(topic, "min.insync.replicas", COPIES_TO_ACKNOWLEDGE),
        )


def _reassignment(installation: Installation, topic: str, copies: int) -> tuple[str, str]:
    """Each partition keeps its replicas and its leader, and the new ones go round the brokers."""
    brokers, plan = sorted(installation.cluster.metadata.brokers), []
    for number, partition in sorted(installation.cluster.metadata.topics[topic].partitions.items()):
        turn = number % len(brokers)
        replicas = list(dict.fromkeys([*partition.replicas, *brokers[turn:], *brokers[:turn]]))
        plan.append({"topic": topic, "partition": number, "replicas": replicas[: max(copies, len(partition.replicas))]})
    text = json.dumps({"version": 1, "partitions": plan}, separators=(",", ":"))
    execute = installation.cluster.command(
        "kafka-reassign-partitions", "--execute", "--reassignment-json-file", "plan.json"
    )
    return f"echo {shlex.quote(text)} > plan.json", f"{execute} --additional"


def _health(installation: Installation, topic: str, properties: Properties) -> Findings:
    needed = int(properties["min.insync.replicas"])
    partitions = installation.cluster.metadata.topics[topic].partitions.values()
    closed = [it.id for it in partitions if it.leader < 0 or len(it.isrs) < min(needed, len(it.replicas))]
    behind = [it.id for it in partitions if len(it.isrs) < len(it.replicas)]
    fix = "Start the brokers that are down, or let them catch up."
    if closed:
        yield failure(f"{topic} takes no writes in partitions {sorted(closed)}: too few replicas are in sync.", fix)
    elif behind:
        yield warning(f"{topic} has replicas out of sync in partitions {sorted(behind)}.", fix)


def _elections(installation: Installation, topic: str, properties: Properties) -> Findings:
    if properties.get("unclean.leader.election.enable") == "true":
        yield failure(
            f"{topic} allows unclean elections: a replica that is behind can lead, and erase acknowledged events.",
            "Forbid them.",
            installation.cluster.alter_command(topic, "unclean.leader.election.enable", "false"),
        )
