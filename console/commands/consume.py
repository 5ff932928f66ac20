from typing import Annotated

import typer

from outbox.console import options


def consume(
    context: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="MODULE:NAME...", help="Each Consumer, such as shop.billing:consumer.")
    ],
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = None,
    log_format: options.LogFormat = None,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Run the handlers of one consumer, or of several. Run several processes to share their partitions."""
    from outbox.console import targets
    from outbox.settings import configure, current

    flags = options.settings_among(context.params)
    before = configure(config=config, **flags)
    consumers = [targets.load(name) for name in names]
    if current() is not before:  # the application has called outbox.configure(), and flags come first even so
        configure(config=config, **current().model_dump() | {name: value for name, value in flags.items() if value})
    options.start_logging(current())  # only now, so that the application's own set-up is the one that counts
    targets.run(consumers)
