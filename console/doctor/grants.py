"""The least that each kind of process needs to be granted."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    APP = "app"
    RELAY = "relay"
    CONSUMER = "consumer"
    OPERATOR = "operator"


class Grant(NamedTuple):
    kind: str
    name: str
    privilege: str
    column: str = ""


def _on(kind: str, privileges: str, names: str) -> set[Grant]:
    return {Grant(kind, name, privilege) for name in names.split() for privilege in privileges.split()}


def _columns(table: str, columns: str, privilege: str = "SELECT") -> set[Grant]:
    return {Grant("TABLE", table, privilege, column) for column in columns.split()}


_SCHEMA = {Grant("SCHEMA", "", "USAGE")}

RECORD = _SCHEMA | _on("TABLE", "INSERT", "events")
_APP = RECORD.union(
    _on("TABLE", "SELECT INSERT UPDATE", "dedup_keys"),
    _on("FUNCTION", "EXECUTE", "cancel record status"),
)

# The figures of `outbox status`, which relays and consumers also serve as metrics. They include no payload.
_SNAPSHOT = _SCHEMA.union(
    _on("TABLE", "SELECT", "migrations lease pending pending_topics scheduled held subscriptions processes"),
    _on("TABLE", "SELECT", "parked schedules schedule_runs watched_runs"),
    _on("TABLE", "SELECT", "positions unhandled_types incidents pauses consumer_names starts"),
    _columns("events", "id recorded_at due_at"),
    _on("FUNCTION", "EXECUTE", "status"),
)
_HEARTBEAT = _on("TABLE", "SELECT INSERT UPDATE", "processes activity")

# Pruning locks rows with SELECT FOR UPDATE before it deletes them, and that takes the UPDATE privilege.
_PRUNE_CONSUMERS = _on("FUNCTION", "EXECUTE", "begin_pruning").union(
    _on("TABLE", "SELECT DELETE", "processed_events parked progress calls incidents failed_attempts"),
    _on("TABLE", "SELECT UPDATE", "consumers"),
    _on("TABLE", "SELECT UPDATE DELETE", "processes activity"),
)
_PRUNE_ALL = _PRUNE_CONSUMERS.union(
    _on("TABLE", "SELECT", "sent"),
    _on("TABLE", "SELECT DELETE", "events"),
    _on("TABLE", "SELECT UPDATE", "origin"),
    _on("TABLE", "SELECT DELETE", "original_payloads"),
    _on("FUNCTION", "EXECUTE", "unmark unmark_batch"),
    _on("TABLE", "SELECT UPDATE DELETE", "sent_batches held schedule_runs dedup_keys cancellations"),
)

_RELAY = _SNAPSHOT.union(
    _HEARTBEAT,
    _PRUNE_ALL,
    _on("TABLE", "SELECT", "oldest_unsent"),
    _on("TABLE", "INSERT", "events sent_batches held schedule_runs"),
    _on("TABLE", "INSERT UPDATE DELETE", "pending lease"),
    _on("TABLE", "UPDATE DELETE", "scheduled"),
    _on("TABLE", "INSERT UPDATE", "schedules"),
    _on("TABLE", "SELECT INSERT UPDATE DELETE", "partitionings transactional_ids"),
    _on("SEQUENCE", "SELECT USAGE", "stamps"),
    _on("SEQUENCE", "SELECT UPDATE", "read_up_to unflushed_term"),
    _on("SEQUENCE", "SELECT", "has_async_commits"),
    _on("SEQUENCE", "UPDATE", "asleep_until"),
    _on("FUNCTION", "EXECUTE", "instance current_origin advance_sequences"),
)
_CONSUMER = _SNAPSHOT.union(
    _HEARTBEAT,
    _PRUNE_CONSUMERS,
    _on("TABLE", "SELECT", "cancellations erased_keys"),
    _on("TABLE", "INSERT", "consumers processed_events calls failed_attempts consumer_names actions"),
    _on("TABLE", "INSERT DELETE", "subscriptions"),
    _on("TABLE", "INSERT UPDATE", "parked progress starts"),
    _on("TABLE", "SELECT INSERT UPDATE DELETE", "parked_keys partition_owners unfinished_calls"),
    _on("TABLE", "INSERT UPDATE DELETE", "positions unhandled_types incidents"),
    _on("SEQUENCE", "USAGE", "call_ids"),
    _on("SEQUENCE", "SELECT", "pruning_up_to"),
    _on("FUNCTION", "EXECUTE", "claim claim_set_limits claim_release_parked claim_doubted_lanes claim_judge"),
    _on("FUNCTION", "EXECUTE", "claim_insert claim_undo_expired is_due is_erased"),
    _on("FUNCTION", "EXECUTE", "instance require_instance current_origin lost_events"),
    _on("FUNCTION", "EXECUTE", "next_call_id sequence_floor advance_sequences"),
)
_ERASE = _on("FUNCTION", "EXECUTE", "is_erased as_uuid").union(
    _on("TABLE", "SELECT INSERT UPDATE", "erased_keys"),
    _on("TABLE", "INSERT", "held cancellations"),
    _on("TABLE", "DELETE", "pending scheduled"),
    _columns("events", "key headers payload", "UPDATE"),
    _columns("lease", "term", "UPDATE"),
    _columns("processed_events", "error", "UPDATE"),
    _columns("progress", "message", "UPDATE"),
)
_OPERATOR = _SNAPSHOT.union(
    _ERASE,
    _columns("processed_events", "source", "UPDATE"),  # for a seek during a rerun
    _PRUNE_ALL,
    _on("TABLE", "SELECT", "oldest_unsent"),
    _on("TABLE", "UPDATE", "parked"),
    _on("FUNCTION", "EXECUTE", "sent_as batch_floor sequence_floor advance_sequences"),
    _on("TABLE", "SELECT INSERT UPDATE DELETE", "parked_keys"),
    _on("TABLE", "DELETE", "schedules subscriptions positions unhandled_types incidents"),
    _on("TABLE", "SELECT INSERT", "actions original_payloads"),
    _on("TABLE", "INSERT DELETE", "pauses"),
    _on("TABLE", "INSERT UPDATE", "consumer_names positions incidents"),
    _columns("events", "payload", "UPDATE"),  # dead replay --data
    _on("TABLE", "INSERT", "pending scheduled"),  # audit --repair
    _on("SEQUENCE", "USAGE", "stamps"),
    _on("SEQUENCE", "UPDATE", "read_up_to"),
    _on("SEQUENCE", "SELECT", "stamps read_up_to pruning_up_to call_ids parked_place_seq"),
)


def _least(grants: set[Grant]) -> set[Grant]:
    """A grant on a table covers its columns."""
    return {grant for grant in grants if not (grant.column and grant._replace(column="") in grants)}


NEEDS = {
    Role.APP: _APP,
    Role.RELAY: _least(_RELAY),
    Role.CONSUMER: _least(_CONSUMER),
    Role.OPERATOR: _least(_OPERATOR),
}

_KINDS = ("SCHEMA", "TABLE", "SEQUENCE", "FUNCTION")
_PRIVILEGES = ("USAGE", "SELECT", "INSERT", "UPDATE", "DELETE", "EXECUTE")


def statements(grants: Iterable[Grant], schema: str, grantee: str) -> list[str]:
    """One GRANT for each object."""
    from psycopg.sql import Identifier

    objects: dict[tuple[str, str], dict[str, list[str]]] = {}
    for it in sorted(grants, key=lambda it: (_KINDS.index(it.kind), it.name, _PRIVILEGES.index(it.privilege), it)):
        objects.setdefault((it.kind, it.name), {}).setdefault(it.privilege, []).append(it.column)
    prefix, role = Identifier(schema).as_string(), Identifier(grantee).as_string()
    return [
        f"GRANT {_listed(privileges)} ON {kind} {f'{prefix}.{name}' if name else prefix} TO {role};"
        for (kind, name), privileges in objects.items()
    ]


def _listed(privileges: dict[str, list[str]]) -> str:
    return ", ".join(f"{name} ({', '.join(columns)})" if all(columns) else name for name, columns in privileges.items())
