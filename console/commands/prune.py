import time
from collections import Counter

from outbox.console import options, terminal


def prune(
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Delete the history that is past its retention, now. A running relay does the same by itself."""
    from outbox.console.progress import progress_bar
    from outbox.db.connection import DatabaseConnection
    from outbox.maintenance import pruner, retention

    settings = options.start(config=config, database_url=database_url, schema=schema)
    deleted = Counter[str]()
    with DatabaseConnection(settings) as connection, progress_bar("Pruning") as show:
        connection.check_schema()
        for batch in pruner.prune(connection.rows, retention.everything(connection.rows, settings)):
            deleted[batch.what] += batch.rows
            show(deleted.total(), None)
            time.sleep(batch.seconds * pruner.REST)
        show(deleted.total(), deleted.total())
    if json:
        terminal.print_json(deleted)
    else:
        print("\n".join(f"Deleted {rows:,} rows of {what}." for what, rows in (+deleted).items()) or "Nothing is old.")
