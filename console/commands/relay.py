import gc
from typing import Annotated

import typer

from outbox.console import options


def relay(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Drain the backlog and exit.")] = False,
    patience: Annotated[
        float, typer.Option(min=1, help="With --once: fail after these seconds without progress.")
    ] = 30,
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = None,
    log_format: options.LogFormat = None,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Publish committed events to Kafka. Run several for failover: one is active and the others stand by."""
    from outbox.console.progress import progress_bar
    from outbox.relay import Relay
    from outbox.relay.once import drain

    service = Relay(options.start(config=config, **options.settings_among(context.params)))
    # This command owns its process, so it may tune the garbage collector, which `Relay` never does to its host.
    # Rows are short-lived and form no cycles, so the collector would only walk them again and again.
    gc.freeze()
    gc.set_threshold(100_000)
    # Once glibc has freed a block this large, it stops returning each page's memory, only to fault it in for the next.
    bytes(16_000_000)
    if not once:
        service.run()
        return
    with progress_bar("Publishing") as show:
        drain(service, patience=patience, show=show)
    print(f"Published {service.progress.sent:,} event{'s' * (service.progress.sent != 1)}.")
    if service.progress.refused:
        print(f"Kafka refused {service.progress.refused:,} for good. See `outbox dead list`.")
