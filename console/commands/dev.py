"""`outbox dev`: everything that an application needs beside it while it is being written."""

from pathlib import Path
from typing import Annotated

import typer

from outbox.console import options


def dev(
    context: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[MODULE:NAME]...", help="Each Consumer, such as shop.jobs:billing.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's. 0 takes a free one.")] = 8787,
    watch: Annotated[
        list[Path] | None,
        typer.Option(exists=True, help="Reload on changes here. It can be repeated.", show_default="this folder"),
    ] = None,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Migrate, and run the relay, the dashboard and consumers that reload. With no URLs, it starts a sandbox."""
    from outbox.console import targets
    from outbox.console.dashboard import require_extra

    for name in names or ():
        targets.check(name)
    require_extra("watchfiles")
    from outbox.console.dev.session import run

    run(names or [], {"config": config, **options.settings_among(context.params)}, port, watch or [Path.cwd()])
