"""`outbox dead`: look at dead letters, and replay or discard them."""

import base64
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from outbox.console import options, terminal
from outbox.errors import OutboxError

if TYPE_CHECKING:
    from outbox.consumers.dead_letters import DeadLetter, Report, Selection
    from outbox.consumers.dead_letters.letters import State

app = typer.Typer(help="Look at dead letters, the relay's and the consumers', and replay or discard them.")

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Event ids.")]
ConsumerName = Annotated[str | None, typer.Option("--consumer", help="Only this consumer's.")]
Relay = Annotated[bool, typer.Option("--relay", help="Only those that the relay could not publish.")]
Topic = Annotated[str | None, typer.Option(help="Only this topic's.")]
Type = Annotated[str | None, typer.Option(help="Only this event type's.")]
Error = Annotated[str | None, typer.Option(help="A part of the class or message of the error, or of its causes.")]
All = Annotated[bool, typer.Option("--all", help="Every one, with no id or filter.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")]

TABLE_ROWS = 100


@app.command("list")
def list_(
    context: typer.Context,
    ids: Ids = None,
    consumer: ConsumerName = None,
    relay: Relay = False,
    topic: Topic = None,
    type: Type = None,
    error: Error = None,
    since: options.Since = None,
    state: Annotated[str, typer.Option(help="Or retrying, waiting, expired or discarded.")] = "dead",
    all: Annotated[bool, typer.Option("--all", help=f"Do not stop the table at {TABLE_ROWS} rows.")] = False,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """List them, each key's in order."""
    from outbox.consumers import dead_letters

    letters = dead_letters.find(state=cast("State", state), **_start(context))
    if json:
        terminal.print_json_array(map(_summary, letters))
        return
    rows = [
        (it.id, it.consumer or "(relay)", it.topic, it.key, it.attempts, it.changed_at, _error(it))
        for it in islice(letters, None if all else TABLE_ROWS)
    ]
    if not rows:
        print("No dead letters." if state == "dead" else f"No {state} events.")
        return
    terminal.print_table(("ID", "CONSUMER", "TOPIC", "KEY", "ATTEMPTS", "SINCE", "ERROR"), rows)
    if next(letters, None):
        print("There are more. Add --all, --json or a filter.")


@app.command()
def show(
    context: typer.Context,
    ids: Ids = None,
    consumer: ConsumerName = None,
    relay: Relay = False,
    topic: Topic = None,
    type: Type = None,
    error: Error = None,
    since: options.Since = None,
    all: All = False,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show them in full, with payload and traceback. By id, this also finds events that are still being retried."""
    from outbox.consumers import dead_letters
    from outbox.consumers.dead_letters import letters

    states: Sequence[State] = get_args(letters.State) if ids else ["dead"]
    selection = _chosen(context, states)
    found = (_details(letter) for state in states for letter in dead_letters.find(state=state, **selection))
    if json:
        terminal.print_json_array(found)
        return
    for details in found:
        terminal.print_fields(details)
        print()


@app.command()
def replay(
    context: typer.Context,
    ids: Ids = None,
    consumer: ConsumerName = None,
    relay: Relay = False,
    topic: Topic = None,
    type: Type = None,
    error: Error = None,
    since: options.Since = None,
    all: All = False,
    rate: Annotated[float | None, typer.Option(help="The most events a second.")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new payload, for one ID. The old is kept.")
    ] = None,
    dry_run: DryRun = False,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Try them again, under their own ids and in order. What waited behind them follows."""
    from outbox.console.progress import progress_bar
    from outbox.consumers import controls, dead_letters

    if data and (len(ids or ()) != 1 or all or rate is not None):
        raise OutboxError("--data is for one dead letter. Give exactly one id, and neither --all nor --rate.")
    selection = _chosen(context, ["dead"])
    if data and ids:
        report = controls.replay_with(ids[0], _contents(data), consumer=consumer, dry_run=dry_run)
    else:
        with progress_bar("Replaying") as progress:
            report = dead_letters.replay(all=all, rate=rate, dry_run=dry_run, progress=progress, **selection)
    _print_report(report, "Would replay" if dry_run else "Replayed", json=json)


@app.command()
def discard(
    context: typer.Context,
    ids: Ids = None,
    consumer: ConsumerName = None,
    relay: Relay = False,
    topic: Topic = None,
    type: Type = None,
    error: Error = None,
    since: options.Since = None,
    all: All = False,
    dry_run: DryRun = False,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Give up on them, and let their keys go on. `list --state discarded` still shows them."""
    from outbox.console.progress import progress_bar
    from outbox.consumers import dead_letters

    selection = _chosen(context, ["dead"])
    with progress_bar("Discarding") as progress:
        report = dead_letters.discard(all=all, dry_run=dry_run, progress=progress, **selection)
    _print_report(report, "Would discard" if dry_run else "Discarded", json=json)


@app.command()
def original(
    id: Annotated[str, typer.Argument(help="The event's id.")],
    consumer: ConsumerName = None,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Print the payload that an event had before `replay --data`. A pipe or a file gets its exact bytes."""
    from outbox.consumers import controls

    options.start(config=config, database_url=database_url, schema=schema)
    payload = controls.original_payload(id, consumer=consumer) or b""
    if sys.stdout.isatty():
        print(terminal.plain(payload.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(payload)


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OutboxError(f"Cannot read {terminal.plain(path)}: {error.strerror}.") from None


def _start(context: typer.Context) -> "Selection":
    given = context.params
    options.start(**{name: given[name] for name in ("config", "database_url", "schema")})
    selection: Any = {name: given[name] for name in ("consumer", "relay", "topic", "type", "error", "since")}
    if empty := [name for name, value in selection.items() if value == ""]:
        raise OutboxError(f"--{empty[0]} is empty. Give it a value, or leave it out.")
    selection |= {"ids": list(given["ids"] or ()) or None, "since": given["since"] and options.since(given["since"])}
    return selection  # type: ignore[no-any-return]


def _chosen(context: typer.Context, states: "Sequence[State]") -> "Selection":
    """Like `_start`, but an empty selection or a mistyped id is an error, before anything is changed."""
    from outbox.consumers import dead_letters

    selection = _start(context)
    if not context.params["all"] and all(value in (None, False) for value in selection.values()):
        raise OutboxError("Nothing is selected. Give an id, a filter such as --consumer, or --all.")
    if ids := selection.get("ids"):
        found = {letter.id.lower() for state in states for letter in dead_letters.find(state=state, **selection)}
        if missing := [str(each) for each in ids if str(each).lower() not in found]:
            raise OutboxError(f"No dead letter matches {terminal.plain(missing[0])}. See `outbox dead list`.")
    return selection


def _error(letter: "DeadLetter") -> str | None:
    return letter.error_class and f"{letter.error_class}: {letter.error}".removesuffix(": ")


def _summary(letter: "DeadLetter") -> dict[str, object]:
    names = [field.name for field in fields(letter) if field.repr]
    return {name: getattr(letter, name) for name in names} | {"error": _error(letter)}


def _details(letter: "DeadLetter") -> dict[str, object]:
    try:
        payload = {"payload": None if letter.payload is None else letter.payload.decode()}
    except UnicodeError:
        payload = {"payload_base64": base64.b64encode(letter.payload or b"").decode()}
    return _summary(letter) | {"headers": letter.headers, **payload, "traceback": letter.traceback}


def _print_report(report: "Report", verb: str, *, json: bool) -> None:
    if json:
        terminal.print_json(asdict(report))
        return
    print(f"{verb} {report.changed:,} dead letter{'s' * (report.changed != 1)}.")
    if report.blocked:
        print(
            f"{report.blocked:,} of them wait behind an earlier dead letter of their key. Replay or discard that one."
        )
