"""The name under which a consumer's rows, group and idempotency keys are kept: the first that it had."""

from outbox.db.database import Rows
from outbox.errors import ConfigurationError

_STORED = "SELECT consumer FROM {schema}.consumer_names WHERE name = %(name)s"
# A name that nobody has yet has no row to lock.
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('outbox name {schema} ' || %(name)s::text))::text"
_OWNER = """
SELECT coalesce(
    (SELECT consumer FROM {schema}.consumer_names WHERE name = %(name)s::text),
    (SELECT name FROM {schema}.consumers WHERE name = %(name)s::text)
)"""
_TAKE = "INSERT INTO {schema}.consumers (name) VALUES (%(name)s) ON CONFLICT DO NOTHING"
_GIVE = "INSERT INTO {schema}.consumer_names (name, consumer) VALUES (%(name)s, %(consumer)s)"
_READERS = """
SELECT DISTINCT consumer FROM {schema}.subscriptions WHERE topic = ANY (%(topics)s::text[]) ORDER BY consumer"""
_IS_REMOVED = "SELECT 1 FROM {schema}.consumers WHERE name = %(name)s AND removed_at IS NOT NULL"


class RemovedConsumer(ConfigurationError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"Consumer {name!r} has been removed, and does not run again. Take it out of the deployment, or give it a "
            "new name and a `start`. `outbox consumer log` shows who removed it."
        )


def stored_name(rows: Rows, name: str) -> str:
    found = rows(_STORED, name=name)
    return str(found[0][0]) if found else name


def owner_of(rows: Rows, name: str) -> str | None:
    """The stored name of the consumer that has or had this name. That stays so until the transaction ends."""
    rows(_LOCK, name=name)
    owner: str | None = rows(_OWNER, name=name)[0][0]
    return owner


def take(rows: Rows, name: str) -> str:
    """Like `owner_of`, but a name that nobody has becomes a new consumer's."""
    if owner := owner_of(rows, name):
        return owner
    rows(_TAKE, name=name)
    return name


def give(rows: Rows, name: str, consumer: str) -> None:
    rows(_GIVE, name=name, consumer=consumer)


def possible_former_names(rows: Rows, name: str, topics: list[str]) -> list[str]:
    """If the database does not know this name, the consumers that read any of the same topics."""
    return [] if rows(_OWNER, name=name)[0][0] else [consumer for (consumer,) in rows(_READERS, topics=topics)]


def refuse_if_removed(rows: Rows, consumer: str) -> None:
    if rows(_IS_REMOVED, name=consumer):
        raise RemovedConsumer(consumer)
