"""`outbox sandbox`: a throwaway PostgreSQL and Kafka, until a signal arrives."""

import signal
import sys
import time
from contextlib import suppress
from json import dumps
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from outbox.console.sandbox import Sandbox

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CHECK_SECONDS = 0.5


def sandbox(
    json: Annotated[bool, typer.Option("--json", help="Print one line of JSON when ready, for scripts.")] = False,
) -> None:
    """Start a throwaway PostgreSQL and Kafka on loopback, and remove them on exit."""
    from outbox.console.sandbox import sandbox as start_sandbox

    with suppress(KeyboardInterrupt):
        for number in STOP_SIGNALS:
            signal.signal(number, _interrupt_once)
        with start_sandbox() as services:
            print(_as_json(services) if json else _as_exports(services), flush=True)
            if not json:
                print("Ready. Ctrl-C removes both servers and their data.", file=sys.stderr)
            _watch(services)


def _interrupt_once(*_: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _watch(services: "Sandbox") -> NoReturn:
    while True:
        services.check()
        time.sleep(CHECK_SECONDS)


def _as_json(services: "Sandbox") -> str:
    return dumps({name: getattr(services, name) for name in ("database_url", "bootstrap_servers", "broker")})


def _as_exports(services: "Sandbox") -> str:
    return (
        f"export OUTBOX_DATABASE_URL={services.database_url}\n"
        f"export OUTBOX_BOOTSTRAP_SERVERS={services.bootstrap_servers}"
    )
