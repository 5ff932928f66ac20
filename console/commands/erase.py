"""`outbox erase`: remove one key's content from the tables."""

import os
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from outbox import timing
from outbox.console import options, terminal
from outbox.errors import OutboxError
from outbox.settings import Settings

if TYPE_CHECKING:
    from outbox.consumers.controls import Erasure

LISTED = 50
KAFKA_SECONDS = 3


def erase(
    context: typer.Context,
    topic: Annotated[str, typer.Option(help="The key's topic.")],
    key: Annotated[str, typer.Option(help="The key, exactly as Kafka has it.")],
    hex: Annotated[bool, typer.Option("--hex", help="The key is given in hexadecimal.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even if unfinished events are discarded.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be erased.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="The most seconds to wait for the relay and running calls.")] = 90,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Remove a key's payloads, headers and error texts from the tables. Its events so far are never handled again."""
    from outbox.consumers import controls

    settings = options.start(config=config, **options.settings_among(context.params))
    if json and not (yes or dry_run):
        raise OutboxError("With --json nothing can be asked. Add --yes or --dry-run.")

    def confirm(found: "Erasure") -> bool:
        if not json:
            _print_found(found)
        question = f"Erase the key{' and discard those events' * bool(found.unfinished)}? It cannot be undone."
        return not dry_run and options.is_confirmed(question, yes=yes)

    erasure = controls.erase(topic, _key(key, is_hex=hex), confirm=confirm, wait=wait)
    if not (erasure.is_done or dry_run):
        raise OutboxError("Nothing was erased.")
    if json:
        terminal.print_json(asdict(erasure) | {"kafka": _what_kafka_keeps(settings, topic)})
    else:
        print("Erased from this database." if erasure.is_done else "Nothing was erased, as this is a dry run.")
        print(_what_kafka_keeps(settings, topic))


def _key(given: str, *, is_hex: bool) -> bytes:
    try:
        return bytes.fromhex(given) if is_hex else os.fsencode(given)
    except ValueError:
        raise OutboxError("With --hex, --key must be pairs of the digits 0-9 and a-f.") from None


def _print_found(found: "Erasure") -> None:
    if not (found.events or found.parked):
        print("No table has an event of this key. Check its spelling: it may also be pruned or erased already.")
    terminal.print_fields(
        {"Recorded events": found.events, "Published": found.published, "Parked copies": found.parked}
    )
    if found.unfinished:
        print("\nThese are unfinished, and erasing discards them:")
        rows = [(it.id, it.type, it.consumer or "(the relay)", it.state) for it in found.unfinished[:LISTED]]
        terminal.print_table(("EVENT", "TYPE", "WAITS FOR", "STATE"), rows)
        if (more := len(found.unfinished) - LISTED) > 0:
            print(f"... and {more:,} more, which --dry-run --json lists.")
    print("\nConsumers on this database will also skip any earlier message of this key that they have yet to read.")


def _what_kafka_keeps(settings: Settings, topic: str) -> str:
    from outbox.console.audit.context import AuditTuning
    from outbox.console.audit.kafka_reader import KafkaReader

    keeps = "Kafka keeps the key's published messages"
    try:
        with closing(KafkaReader(settings, KAFKA_SECONDS, AuditTuning())) as kafka:
            policy = kafka.policy(topic)
    except OutboxError:  # no broker is set, none answers, or there is no such topic
        return f"{keeps} until the topic's retention or compaction removes them. Its settings could not be read."
    ends = []
    if policy.retention_ms is not None:
        ends.append(f"they are older than retention.ms, {timing.duration(policy.retention_ms / 1000)}")
    if policy.retention_bytes is not None:
        ends.append(f"their partition outgrows retention.bytes, {policy.retention_bytes:,}")
    if policy.compacts:
        ends.append("compaction finds a later message of the key, so record a tombstone for it now")
    return f"{keeps} at least until {', or '.join(ends)}." if ends else f"{keeps} for ever: the topic has no limit."
