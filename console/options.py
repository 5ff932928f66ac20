"""The flags and the start-up that commands share."""

import logging
import sys
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from outbox import timing
from outbox.errors import OutboxError
from outbox.imports import is_instance
from outbox.settings import Settings, configure, current

Config = Annotated[Path | None, typer.Option(help="The settings file.", show_default="./outbox.toml")]
DatabaseUrl = Annotated[str | None, typer.Option(help="PostgreSQL's URL.", show_default="$OUTBOX_DATABASE_URL")]
BootstrapServers = Annotated[str | None, typer.Option(help="Kafka brokers.", show_default="$OUTBOX_BOOTSTRAP_SERVERS")]
Schema = Annotated[str | None, typer.Option(help="The schema that holds the outbox tables.", show_default="outbox")]
MetricsPort = Annotated[int | None, typer.Option(help="Serve /metrics, /livez and /readyz on this port.")]
MetricsHost = Annotated[str | None, typer.Option(help="The address to serve them on.", show_default="127.0.0.1")]
LogFormat = Annotated[str | None, typer.Option(help="text or json.", show_default="text")]
Since = Annotated[str | None, typer.Option(help="An age such as 90s, 15m, 2h or 7d, or an ISO 8601 time.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def settings_among(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in Settings.model_fields}


def start(**flags: Any) -> Settings:
    """Make the flags this process's settings, and send the package's log to stderr."""
    configure(**flags)
    settings = current()
    start_logging(settings)
    return settings


def start_logging(settings: Settings) -> None:
    """If the application has set up logging, its handlers are kept. They are only given a formatter, for JSON."""
    # The root logger stays at WARNING: at INFO, SQLAlchemy would log parameters.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("outbox").setLevel(logging.INFO)
    if settings.log_format == "json":
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        for handler in logging.getLogger().handlers:
            handler.setFormatter(
                JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp="time")
            )


def is_confirmed(question: str, *, yes: bool) -> bool:
    if not (yes or sys.stdin.isatty()):
        raise OutboxError("Nothing has changed, because there is no terminal to ask. To go ahead, add --yes.")
    return yes or typer.confirm(question)


def logs_json() -> bool:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return any(is_instance(each, "pythonjsonlogger.json", "JsonFormatter") for each in formatters)


def since(text: str) -> timedelta | datetime:
    try:
        if isinstance(age := timing.span_of(text), timedelta):
            return age
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise OutboxError(
            f"--since {text!r} is neither an age such as 2h nor a time such as 2027-01-31T08:00Z."
        ) from None
