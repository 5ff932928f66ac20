"""`outbox sandbox`: a throwaway PostgreSQL and Kafka, until a signal arrives."""

import sys
import time
from json import dumps
from typing import Annotated

import typer

from outbox.console.interrupts import until_interrupted

CHECK_SECONDS = 0.5


def sandbox(
    json: Annotated[bool, typer.Option("--json", help="Print one line of JSON when ready, for scripts.")] = False,
) -> None:
    """Start a throwaway PostgreSQL and Kafka on loopback, and remove them on exit."""
    from outbox.console.sandbox import sandbox as start_sandbox

    with until_interrupted(), start_sandbox() as services:
        url, servers = services.database_url, services.bootstrap_servers
        if json:
            print(dumps({"database_url": url, "bootstrap_servers": servers, "broker": services.broker}), flush=True)
        else:
            print(f"export OUTBOX_DATABASE_URL={url}\nexport OUTBOX_BOOTSTRAP_SERVERS={servers}", flush=True)
            print("Ready. Ctrl-C removes both servers and their data.", file=sys.stderr)
        while True:
            services.check()
            time.sleep(CHECK_SECONDS)
