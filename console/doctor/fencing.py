"""Whether a relay that has lost its lease can be shut out of the topics that `fenced_topics` names."""

from collections import defaultdict

from confluent_kafka import KafkaError

from outbox.console.doctor.cluster import Denied
from outbox.console.doctor.findings import Finding, Findings, Unchecked, failure, ok, unchecked, warning
from outbox.console.doctor.installation import Installation
from outbox.relay.publishing.transactional import ID_PREFIX

COPIES_OF_STATE = "transaction.state.log.replication.factor"
NAMED_TOPICS = 5
_OR_NONE = 'Or accept late copies, with fenced_topics = "none".'


def check(installation: Installation) -> Findings:
    yield from _of_relays(installation)
    if installation.settings.fenced_topics == "none":
        yield ok('It is turned off, with fenced_topics = "none".')
    elif installation.role in (None, "relay"):
        yield from _of_this_login(installation)
    else:
        yield ok("No live relay reports a topic that it cannot fence. `--role relay` tries a relay's own login.")


def _of_relays(installation: Installation) -> Findings:
    for relay in installation.live_processes:
        topics_by_reason = defaultdict(list)
        for topic, reason in sorted(relay.unfenced.items()):
            topics_by_reason[reason.rstrip(".")].append(topic)
        for reason, topics in topics_by_reason.items():
            fix = f"Mend that, and the relay resumes fencing by itself. {_OR_NONE}"
            yield failure(f"Relay {relay.name} publishes {_some(topics)} without fencing: {reason}.", fix)


def _of_this_login(installation: Installation) -> Findings:
    fences_all, fenced = installation.settings.fenced_topics == "all", []
    for topic, properties in installation.properties.items():
        if not installation.is_published(topic):
            continue
        if fences_all or (isinstance(properties, dict) and "compact" in properties.get("cleanup.policy", "")):
            fenced.append(topic)
        if isinstance(properties, Denied):
            loss = "fit its batches to the topic" if fences_all else "tell whether to fence it"
            yield _missing_acl(installation, "DescribeConfigs", f"the topic {topic}", loss, "--topic", topic)
        elif isinstance(properties, Unchecked) and not fences_all:
            yield unchecked(properties, topic)
    if fenced and (error := installation.cluster.transactions_error()):
        yield _no_transactions(installation, error, _some(fenced))
    yield ok(f"This login can fence {_some(fenced)}." if fenced else "No topic that the relay feeds needs it.")


def _no_transactions(installation: Installation, error: KafkaError, topics: str) -> Finding:
    if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
        resource = ("--transactional-id", ID_PREFIX, "--resource-pattern-type", "prefixed")
        return _missing_acl(
            installation, "Write", f"the TransactionalId prefix {ID_PREFIX}", f"fence {topics}", *resource
        )
    problem = f"Kafka does not start transactions, so a relay cannot fence {topics}"
    if not error.retriable():
        return failure(f"{problem}: {error.str()}.", f"Mend that. {_OR_NONE}")
    # Kafka makes the topic for the state of transactions on first use. While it cannot, it only says to try again.
    copies, brokers = installation.cluster.broker_property(COPIES_OF_STATE), len(installation.cluster.metadata.brokers)
    fix = f"Add brokers, or lower {COPIES_OF_STATE} and transaction.state.log.min.isr, and restart them. {_OR_NONE}"
    if copies and int(copies) > brokers:
        return failure(f"{problem}: {COPIES_OF_STATE} is {copies}, and the number of brokers is {brokers}.", fix)
    return warning(
        f"{problem}: no coordinator was ready in {installation.timeout:g} s.",
        f"Try a longer --timeout. If it lasts, there may be too few brokers. {fix}",
    )


def _missing_acl(installation: Installation, operation: str, where: str, loss: str, *resource: str) -> Finding:
    """Only a warning without `--role relay`, since the relay may have another login than the doctor."""
    is_relay = installation.role == "relay"
    return (failure if is_relay else warning)(
        f"This login lacks {operation} on {where}, so a relay that uses it cannot {loss}.",
        f"{'Grant it' if is_relay else 'If a relay uses this login, grant it'}, as an administrator of Kafka.",
        installation.cluster.allow_command(operation, *resource),
    )


def _some(topics: list[str]) -> str:
    more = len(topics) - NAMED_TOPICS
    return ", ".join(topics[:NAMED_TOPICS]) + (f" and {more} more" if more > 0 else "")
