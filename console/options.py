"""The flags and the start-up that commands share."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from outbox.settings import Settings, configure

Config = Annotated[Path | None, typer.Option(help="The settings file.", show_default="./outbox.toml")]
DatabaseUrl = Annotated[str | None, typer.Option(help="PostgreSQL's URL.", show_default="$OUTBOX_DATABASE_URL")]
BootstrapServers = Annotated[str | None, typer.Option(help="Kafka brokers.", show_default="$OUTBOX_BOOTSTRAP_SERVERS")]
Schema = Annotated[str | None, typer.Option(help="The schema that holds the outbox tables.", show_default="outbox")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def start(**flags: Any) -> Settings:
    """Make the flags this process's settings, and send the package's log to stderr."""
    start_logging()
    return configure(**flags)


def start_logging() -> None:
    # The root logger stays at WARNING: at INFO, SQLAlchemy would log parameters.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("outbox").setLevel(logging.INFO)
