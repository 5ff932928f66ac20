"""`outbox consumer`: steer a consumer, and see who has."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, cast

import typer

from outbox.console import options, terminal
from outbox.errors import OutboxError

if TYPE_CHECKING:
    from outbox.consumers.controls import Removal, SeekPlan
    from outbox.consumers.controls.seeking import Destination

app = typer.Typer(help="Pause, resume, seek, rename or remove a consumer, and see who has.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The consumer's name.")]
OneTopic = Annotated[str | None, typer.Option(help="Only this topic.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what it would do, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
Wait = Annotated[float, typer.Option(min=0, help="The most seconds to wait for running calls to end.")]


@app.command()
def pause(
    name: Name,
    topic: OneTopic = None,
    reason: Annotated[str | None, typer.Option(help="Shown in `outbox status`, and kept in the log.")] = None,
    wait: Wait = 90,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Start no more of its events, even after a restart. The backlog stays in Kafka."""
    from outbox.consumers import controls

    options.start(config=config, database_url=database_url, schema=schema)
    is_new = controls.pause(name, topic=topic, reason=reason, wait=wait)
    state = "is paused" if is_new else "was paused already"
    print(f"{_subject(name, topic)} {state}. {'No call is running.' if wait else 'Calls may still be running.'}")


@app.command()
def resume(
    name: Name,
    topic: OneTopic = None,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """End the pause of one topic, or all of its pauses."""
    from outbox.consumers import controls

    options.start(config=config, database_url=database_url, schema=schema)
    print(f"{_subject(name, topic)} {'is resumed' if controls.resume(name, topic=topic) else 'was not paused'}.")


@app.command()
def seek(
    name: Name,
    topic: Annotated[str, typer.Option(help="The topic to move in.")],
    to: Annotated[str, typer.Option(help="earliest, now, an ISO 8601 time, an age such as 2h, or an offset.")],
    partition: Annotated[int | None, typer.Option(min=0, help="Only this partition. An offset needs it.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Run the events that it has processed once more.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    wait: Wait = 90,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Skip events, go back for those that it left out, or run them all again. It first shows what that means."""
    from outbox.consumers import controls

    def confirm(plan: "SeekPlan") -> bool:
        _print_plan(plan)
        return options.is_confirmed("Seek?", yes=yes)

    options.start(config=config, database_url=database_url, bootstrap_servers=bootstrap_servers, schema=schema)
    plan = controls.seek(
        name,
        topic=topic,
        to=_destination(to),
        partition=partition,
        again=again,
        dry_run=dry_run,
        confirm=confirm,
        wait=wait,
    )
    if dry_run:
        _print_plan(plan)
    else:
        print(f"Consumer {name} has moved. If it is paused, it stays so.")


@app.command()
def rename(
    old: Name,
    new: Annotated[str, typer.Argument(help="The name that its code is to have.")],
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Let it run under a new name, with all that it has done. Do this before you deploy that name."""
    from outbox.consumers import controls

    options.start(config=config, database_url=database_url, schema=schema)
    stored = controls.rename(old, new)
    print(f"Consumer {old} is now {new}, and may run under either name. Its Kafka group is still {stored}.")


@app.command()
def remove(
    name: Name,
    dry_run: DryRun = False,
    yes: Yes = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Retire one that has been stopped. It stops alarming, and can never start again."""
    from outbox.consumers import controls

    def show(removal: "Removal") -> None:
        print(f"Consumer {name} will never start again, under any name that it has had.")
        print(f"Its dead, retrying and waiting events will be discarded: {removal.discarded:,}.")

    def confirm(removal: "Removal") -> bool:
        show(removal)
        return options.is_confirmed("Remove it?", yes=yes)

    options.start(config=config, database_url=database_url, schema=schema)
    removal = controls.remove(name, dry_run=dry_run, confirm=confirm)
    if dry_run:
        show(removal)
    else:
        print(f"Consumer {name} is removed. Kafka will let the offsets of its group {removal.consumer} expire.")


@app.command()
def log(
    name: Annotated[str | None, typer.Argument(help="Only this consumer's entries.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most entries.")] = 100,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show who did what, the newest first."""
    from outbox.consumers import controls

    options.start(config=config, database_url=database_url, schema=schema)
    entries = controls.history(name, limit=limit)
    if json:
        terminal.print_json_array(map(asdict, entries))
    elif entries:
        rows = [(it.done_at, it.who, it.action, it.consumer, it.topic, _details(it.details)) for it in entries]
        terminal.print_table(("WHEN", "WHO", "ACTION", "CONSUMER", "TOPIC", "DETAILS"), rows, widest=100)
    else:
        print("The log is empty.")


def _destination(text: str) -> "Destination":
    if text in ("earliest", "now"):
        return cast("Destination", text)
    if text.isascii() and text.isdigit():
        return int(text)
    try:
        time = options.since(text)
    except OutboxError:
        raise OutboxError(
            f"--to {text!r} is not earliest, now, a time such as 2027-01-31T08:00Z, an age such as 2h, or an offset."
        ) from None
    return time if isinstance(time, datetime) else datetime.now(UTC) - min(time, timedelta(days=36_500))


def _print_plan(plan: "SeekPlan") -> None:
    terminal.print_table(("PARTITION", "FROM", "TO"), [(number, *move) for number, move in plan.offsets.items()])
    counts = {
        "Events that will be skipped": plan.skipped,
        "Events that will run again": plan.repeated,
        "Events that it had left out, and that will now run": plan.first_runs,
        "Events whose records are pruned, which run only with --again": plan.too_old,
        "Further offsets, too many to look at": plan.uncounted,
    }
    lines = [f"{what}: {count:,}." for what, count in counts.items() if count]
    print("\n".join(lines) or "No event will be skipped, and none that it has passed will run.")
    if plan.repeated_calls is None:
        print("Any @external handler will repeat its calls. The consumer last ran a release that does not list them.")
    for handler, calls in (plan.repeated_calls or {}).items():
        more = " or more" if plan.uncounted else ""
        print(f"Calls that the @external handler {terminal.plain(handler)} will repeat: {calls:,}{more}.")


def _subject(name: str, topic: str | None) -> str:
    return f"Topic {topic} of consumer {name}" if topic else f"Consumer {name}"


def _details(details: dict[str, object]) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in details.items()) or None
