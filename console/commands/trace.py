from dataclasses import asdict
from typing import Annotated

import typer

from outbox.console import options, terminal
from outbox.errors import UnknownEventError


def trace(
    event_id: Annotated[str, typer.Argument(metavar="ID", help="The id from record(), or its last 12 digits.")],
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show an event's life as a timeline."""
    from outbox.console.timeline import remarks, timeline
    from outbox.db.connection import DatabaseConnection
    from outbox.monitoring.trace import TraceReader, full_id
    from outbox.status_query import UNKNOWN

    settings = options.start(config=config, database_url=database_url, schema=schema)
    with DatabaseConnection.for_tool(settings) as connection:
        whole_id = full_id(connection.rows, event_id)
        found = TraceReader(connection.rows).trace(whole_id) if whole_id else None
    if not found:
        raise UnknownEventError(UNKNOWN)
    moments = timeline(found)
    if json:
        fields = asdict(found)
        more = {name: fields[name] for name in ("absent", "failed_attempts", "blockers", "late_seconds")}
        listed = [{"at": at, "what": what} for at, what, _ in moments]
        terminal.print_json(fields["status"] | more | {"timeline": listed})
        return
    terminal.print_fields(
        {name: terminal.plain(getattr(found.status, name)) for name in ("id", "topic", "key", "type", "state")}
    )
    print()
    for at, what, _ in moments:
        print(f"{terminal.moment(at, 'milliseconds')}  {terminal.plain(what)}")
    if now := remarks(found):
        print("", *(terminal.plain(it.what) for it in now), sep="\n")
