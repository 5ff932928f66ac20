from dataclasses import asdict
from typing import Annotated

import typer

from outbox.console import options, terminal


def trace(
    event_id: Annotated[str, typer.Argument(metavar="ID", help="The id that record() returned.")],
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show an event's life as a timeline."""
    from outbox import status
    from outbox.console.timeline import timeline
    from outbox.db import database

    settings = options.start(config=config, database_url=database_url, schema=schema)
    with database.connect(settings, autocommit=True) as connection:
        found = status(connection, event_id.strip())
    moments = timeline(found)
    if json:
        terminal.print_json(asdict(found) | {"timeline": [{"at": at, "what": what} for at, what, _ in moments]})
        return
    terminal.print_fields(
        {name: terminal.plain(getattr(found, name)) for name in ("id", "topic", "key", "type", "state")}
    )
    print()
    for at, what, _ in moments:
        print(f"{terminal.moment(at, 'milliseconds')}  {terminal.plain(what)}")
