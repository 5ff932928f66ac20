import time
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.console import options, terminal
from outbox.errors import OutboxError
from outbox.timing import SPAN_HINT, duration, span_of

if TYPE_CHECKING:
    from outbox.monitoring.snapshot import Snapshot
    from outbox.settings import Settings

WATCH_SECONDS = 2


def _seconds(text: str) -> float:
    span = span_of(text)
    with suppress(ValueError):
        if (seconds := span.total_seconds() if isinstance(span, timedelta) else float(text)) >= 0:
            return seconds
    raise typer.BadParameter(f"it takes a number of seconds, or {SPAN_HINT}.")


def status(
    max_age: Annotated[
        float | None,
        typer.Option(parser=_seconds, metavar="AGE", help="Also exit 1 if any work is older."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help=f"Look again every {WATCH_SECONDS} seconds.")] = False,
    forget: Annotated[str | None, typer.Option(metavar="CONSUMER", help="Stop expecting a retired consumer.")] = None,
    dismiss: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Delete an incident that needs no more. It can be repeated.")
    ] = None,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show the backlog, each consumer's lag and failures, the processes, and what needs attention.

    It exits 1 while a consumer has an open incident, or events set aside untried. With --json, only under --max-age.
    """
    from outbox.db.connection import DatabaseConnection
    from outbox.monitoring import subscriptions
    from outbox.monitoring.collector import take_snapshot

    if max_age is not None and watch:
        raise typer.BadParameter("it does not go with --watch.", param_hint="--max-age")
    if dismiss and (watch or json or max_age is not None or forget is not None):
        raise typer.BadParameter("it does not go with --watch, --json, --max-age or --forget.", param_hint="--dismiss")
    settings = options.start(
        config=config, database_url=database_url, bootstrap_servers=bootstrap_servers, schema=schema
    )
    if forget is not None:
        with DatabaseConnection.for_tool(settings) as connection:
            subscriptions.forget(connection.rows, forget)
        print(f"Forgot {terminal.plain(forget)}. Its positions, processed events and dead letters are kept.")
    elif dismiss:
        from outbox.console import dismissing

        with DatabaseConnection.for_tool(settings) as connection:
            for each in dict.fromkeys(dismiss):
                with connection.driver.transaction():
                    incident = dismissing.dismiss(connection.rows, each.strip())
                print(f"Dismissed: {terminal.plain(incident.text)}")
    elif watch:
        with suppress(KeyboardInterrupt):
            _watch(settings, json=json)
    else:
        snapshot = take_snapshot(settings)
        _print(snapshot, json=json)
        if max_age is not None or not json:  # a program that reads the JSON finds the same among its `problems`
            _check_nothing_is_missed(snapshot)
        if max_age is not None:
            _check_age(snapshot, max_age, settings)


def _watch(settings: "Settings", *, json: bool) -> None:
    """An error from PostgreSQL is printed and does not end it, since an outage is when it is most wanted."""
    import psycopg

    from outbox.db import database
    from outbox.monitoring.collector import take_snapshot

    while True:
        try:
            snapshot = take_snapshot(settings)
        except psycopg.OperationalError as error:
            typer.echo(f"Error from PostgreSQL: {terminal.plain(database.describe(error))}", err=True)
        else:
            if not json:
                terminal.clear()
            _print(snapshot, json=json)
            print(end="", flush=True)
        time.sleep(WATCH_SECONDS)


def _print(snapshot: "Snapshot", *, json: bool) -> None:
    from outbox.console import status_page
    from outbox.monitoring.notices import notices
    from outbox.monitoring.problems import problems

    if json:
        found = [problem._asdict() for problem in problems(snapshot)]
        notes = [{"kind": it.kind, "subject": it.consumer, "text": it.text, "incident": it.id} for it in snapshot.notes]
        derived = {"oldest_work_seconds": snapshot.oldest_work_seconds, "problems": found, "notes": notes}
        derived["notices"] = [notice._asdict() for notice in notices(snapshot)]
        terminal.print_json(asdict(snapshot) | derived)
    else:
        status_page.show(snapshot)


def _check_nothing_is_missed(snapshot: "Snapshot") -> None:
    """These never clear by themselves, and no backlog grows behind them, so no age would ever show them."""
    for it in snapshot.consumers:
        if it.open_incidents:
            raise OutboxError(f"Consumer {terminal.plain(it.name)} has an incident to repair or dismiss.")
        if it.untried_dead_letters:
            raise OutboxError(f"Consumer {terminal.plain(it.name)} has set events aside for a decision.")


def _check_age(snapshot: "Snapshot", max_age: float, settings: "Settings") -> None:
    if snapshot.oldest_work_seconds > max_age:
        age = duration(snapshot.oldest_work_seconds)
        raise OutboxError(f"The oldest work has waited {age}, and --max-age is {duration(max_age)}.")
    if settings.bootstrap_servers and (unknown := [it for it in snapshot.consumers if it.lag_error]):
        raise OutboxError(f"The lag of {unknown[0].name} is unknown: {unknown[0].lag_error}. Run `outbox doctor`.")
