"""One real broker with an authorizer, on which a login may do only what it has been allowed."""

from contextlib import contextmanager

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from outbox.console.sandbox import KafkaUnavailableError, LocalKafka
from tests.support.topics import Topics
from tests.support.waiting import wait_until

USERS, PASSWORD = [f"user{number}" for number in range(30)], "right-horse-battery"
_ACCOUNTS = " ".join(f'user_{user}="{PASSWORD}"' for user in USERS)
PROPERTIES = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",  # the broker itself, and whoever uses the listener that has no login
    "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN",
    "listener.name.sasl.plain.sasl.jaas.config": (
        f"org.apache.kafka.common.security.plain.PlainLoginModule required {_ACCOUNTS};"
    ),
}


@contextmanager
def authorizing_kafka(properties=None):
    try:
        cluster = LocalKafka(PROPERTIES | (properties or {}), listeners={"SASL": "SASL_PLAINTEXT"}, brief=True)
    except KafkaUnavailableError:
        pytest.skip("needs a real broker, run from Kafka's jars")
    with cluster:
        yield Authorizing(cluster)


class Authorizing:
    """`topics` may do anything."""

    def __init__(self, cluster):
        self.cluster, self.topics, self._unused = cluster, Topics(cluster.bootstrap_servers), iter(USERS)

    def new_login(self, settings):
        """A principal with no ACL, and the settings that log in as it."""
        user = next(self._unused)
        login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
        login |= {"sasl.username": user, "sasl.password": PASSWORD}
        changes = {"bootstrap_servers": self.cluster.listeners["SASL"], "kafka": login}
        return f"User:{user}", settings.model_copy(update=changes)

    def allow(self, principal, operation, kind, name, pattern="literal"):
        """Takes the words of Kafka's own tools, such as "DescribeConfigs", and waits until the broker has the ACL."""
        rule = (_member(ResourceType, kind), name, _member(ResourcePatternType, pattern), principal, "*")
        rule += (_member(AclOperation, operation), AclPermissionType.ALLOW)
        [created] = self.topics.admin.create_acls([AclBinding(*rule)]).values()
        created.result(30)
        wait_until(lambda: self.topics.admin.describe_acls(AclBindingFilter(*rule)).result(30))

    def revoke(self, principal, kind):
        """Remove the principal's ACLs on every resource of that kind."""
        rules = AclBindingFilter(
            _member(ResourceType, kind),
            None,
            ResourcePatternType.ANY,
            principal,
            None,
            AclOperation.ANY,
            AclPermissionType.ANY,
        )
        assert self.topics.admin.delete_acls([rules])[rules].result(30)
        wait_until(lambda: not self.topics.admin.describe_acls(rules).result(30))


def _member(members, word):
    return {each.name.replace("_", ""): each for each in members}[word.upper()]
