from typing import Annotated

import typer

from outbox.console import options


def migrate(
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL instead of running it.")] = False,
    after: Annotated[int, typer.Option(min=0, help="With --sql: the version that the database has.")] = 0,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Create or upgrade the outbox tables. Safe to run twice, or from two hosts at once."""
    from outbox import migrations

    if after and not sql:
        raise typer.BadParameter("it needs --sql. Without it, the database tells its version.", param_hint="--after")
    settings = options.start(config=config, database_url=database_url, schema=schema)
    if sql:
        print(migrations.script(settings, after=after), end="")
        return
    for name in migrations.migrate(settings):
        print(f"Applied {name}.")
    print(f'The schema "{settings.schema}" is up to date.')
