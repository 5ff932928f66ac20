from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.console import options, terminal
from outbox.console.doctor.grants import Role

if TYPE_CHECKING:
    from outbox.console.doctor.findings import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red", "could-not-check": "cyan"}
_COLUMN = 16


def doctor(
    role: Annotated[Role | None, typer.Option(help="Fail unless the database role can serve as this.")] = None,
    topic: Annotated[list[str] | None, typer.Option(help="Check this topic too. It can be repeated.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each answer.")] = 5,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Check PostgreSQL and Kafka, and name the fix for each fault. It changes nothing, and exits 1 on a failure."""
    from outbox.console.doctor.checks import examine
    from outbox.message import is_topic

    if not 0.1 <= timeout <= 3600:
        raise typer.BadParameter("give 0.1 to 3600 seconds.", param_hint="--timeout")
    if not all(map(is_topic, topic or ())):
        raise typer.BadParameter("a name is 1 to 249 ASCII letters, digits, '.', '_' or '-'.", param_hint="--topic")
    settings = options.start(
        config=config, database_url=database_url, bootstrap_servers=bootstrap_servers, schema=schema
    )
    counts: Counter[str] = Counter()
    findings = []
    for finding in examine(settings, role=role, topics=topic or (), timeout=timeout):
        counts[finding.status] += 1
        findings.append(asdict(finding))
        if not json:
            _print(finding)
    if json:
        terminal.print_json_array(findings)
    else:
        print("\n" + ", ".join(f"{status}: {counts[status]}" for status in _COLOURS))
    if counts["failure"]:
        raise typer.Exit(1)


def _print(it: "Finding") -> None:
    status = typer.style(it.status.ljust(_COLUMN), fg=_COLOURS[it.status])
    typer.echo(f"{status} {it.check}: {terminal.plain(it.message)}")
    if it.fix:
        typer.echo(f"{'':{_COLUMN}} Fix: {terminal.plain(it.fix)}")
    for line in (line for command in it.commands for line in command.split("\n")):
        typer.echo(f"{'':{_COLUMN}}   {terminal.plain(line)}")
