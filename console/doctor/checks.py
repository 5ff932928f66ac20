"""Run every check."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace

from outbox.console.doctor import brokers, fencing, postgres, privileges, replicas, schema, sequences, topics
from outbox.console.doctor.findings import Finding, Findings, unchecked
from outbox.console.doctor.grants import Role
from outbox.console.doctor.installation import Installation
from outbox.settings import Settings

Check = Callable[[Installation], Findings]

CHECKS: dict[str, Check] = {
    "postgres": postgres.connection,
    "schema": schema.version,
    "triggers": schema.triggers,
    "sequences": sequences.check,
    "privileges": privileges.check,
    "pooler": postgres.pooler,
    "durability": postgres.durability,
    "kafka": brokers.check,
    "schedules": topics.schedules,
    "topics": topics.existence,
    "sizes": topics.sizes,
    "replication": replicas.check,
    "compaction": topics.compaction,
    "fencing": fencing.check,
    "deduplication": topics.deduplication,
}


def examine(
    settings: Settings, *, role: Role | None = None, topics: Iterable[str] = (), timeout: float = 5
) -> Findings:
    """At least one finding for each check. `topics` are checked besides those that the database knows."""
    with closing(Installation(settings, role, topics, timeout)) as installation:
        for name, check in CHECKS.items():
            yield from (replace(finding, check=name) for finding in _run(check, installation))


def _run(check: Check, installation: Installation) -> list[Finding]:
    found: list[Finding] = []
    try:
        for finding in check(installation):
            found.append(finding)
    except Exception as error:  # whatever stops one check must not hide the others
        found.append(unchecked(error))
    return [finding for finding in found if finding.status != "ok"] or found
