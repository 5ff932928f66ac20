"""The `outbox` command. Each command imports what it needs when it runs, so that starting is quick."""

import logging
import sys
from typing import Annotated, NoReturn

import typer

from outbox.console import options
from outbox.console.commands import (
    audit,
    catalog,
    consume,
    consumer,
    dashboard,
    dead,
    demo,
    dev,
    doctor,
    erase,
    grants,
    migrate,
    prune,
    relay,
    sandbox,
    schedules,
    status,
    trace,
)
from outbox.errors import OutboxError

app = typer.Typer(
    help="A transactional outbox for SQLAlchemy, PostgreSQL and Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so payloads and passwords
)
for command in (
    migrate.migrate,
    relay.relay,
    consume.consume,
    status.status,
    trace.trace,
    audit.audit,
    schedules.schedules,
    catalog.catalog,
    prune.prune,
    erase.erase,
    doctor.doctor,
    grants.grants,
    dashboard.dashboard,
    dev.dev,
    sandbox.sandbox,
    demo.demo,
):
    app.command()(command)
app.add_typer(consumer.app, name="consumer")
app.add_typer(dead.app, name="dead")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"outbox {version('sqlalchemy-outbox-relay')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None, name: str = "outbox") -> None:
    try:
        app(arguments, prog_name=name)
    except OutboxError as error:
        _fail(f"Error: {error}")
    except Exception as error:
        from outbox.db import database

        if not database.is_database_error(error):
            raise
        _fail(f"Error from PostgreSQL: {database.describe(error)}")


def _fail(message: str) -> NoReturn:
    if options.logs_json():
        logging.getLogger("outbox").error("%s", message)
        sys.exit(1)
    sys.exit(message)
