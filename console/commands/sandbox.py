"""`outbox sandbox`: a throwaway PostgreSQL and Kafka, until a signal arrives."""

import signal
import sys
import time
from contextlib import suppress
from json import dumps
from typing import Annotated, NoReturn

import typer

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
            url, servers = services.database_url, services.bootstrap_servers
            if json:
                print(dumps({"database_url": url, "bootstrap_servers": servers, "broker": services.broker}), flush=True)
            else:
                print(f"export OUTBOX_DATABASE_URL={url}\nexport OUTBOX_BOOTSTRAP_SERVERS={servers}", flush=True)
                print("Ready. Ctrl-C removes both servers and their data.", file=sys.stderr)
            while True:
                services.check()
                time.sleep(CHECK_SECONDS)


def _interrupt_once(*_: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
