import gc
import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outbox.console import options
from outbox.errors import ConfigurationError

if TYPE_CHECKING:
    from outbox.consumers.running import BaseConsumer


def consume(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="The Consumer, such as shop.billing:consumer.")],
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = None,
    log_format: options.LogFormat = None,
    database_url: options.DatabaseUrl = None,
    bootstrap_servers: options.BootstrapServers = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Run a consumer's handlers. Run several processes to share its partitions."""
    from outbox.settings import configure, current

    flags = options.settings_among(context.params)
    before = configure(config=config, **flags)
    consumer = _load(target)
    if current() is not before:  # the application has called outbox.configure(), and flags come first even so
        configure(config=config, **current().model_dump() | {name: value for name, value in flags.items() if value})
    options.start_logging(current())  # only now, so that the application's own set-up is the one that counts
    # Buffered events live long enough to cause full collections, and each would walk the application's own objects.
    gc.collect()
    gc.freeze()
    consumer.run()


def _load(target: str) -> "BaseConsumer":
    from outbox.consumers.running import BaseConsumer

    module, _, name = target.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ConfigurationError(
            f"{target!r} is not MODULE:NAME. For `billing` in shop/jobs.py, write shop.jobs:billing."
        )
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # one of the application's own imports, which its traceback will show
        raise ConfigurationError(f"There is no module {module}. Run this from the folder that contains it.") from None
    consumers = [each for each, value in vars(found).items() if isinstance(value, BaseConsumer)]
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, BaseConsumer):
        raise ConfigurationError(f"{target} is not a Consumer. That module has: {', '.join(consumers) or 'none'}.")
    return found
