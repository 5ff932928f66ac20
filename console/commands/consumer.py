"""`outbox consumer`: steer a consumer, and see who has."""

from dataclasses import asdict
from typing import Annotated

import typer

from outbox.console import options, terminal

app = typer.Typer(help="Pause, resume, seek, rename or remove a consumer, and see who has.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The consumer's name.")]
OneTopic = Annotated[str | None, typer.Option(help="Only this topic.")]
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


def _subject(name: str, topic: str | None) -> str:
    return f"Topic {topic} of consumer {name}" if topic else f"Consumer {name}"


def _details(details: dict[str, object]) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in details.items()) or None
