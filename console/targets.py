"""Import the consumers that a command names, and run them."""

import gc

from outbox.console.loading import import_module
from outbox.consumers.running import BaseConsumer, run_together
from outbox.errors import ConfigurationError


def check(target: str) -> None:
    """Only its form, so nothing is imported."""
    module, _, name = target.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ConfigurationError(
            f"{target!r} is not MODULE:NAME. For `billing` in shop/jobs.py, write shop.jobs:billing."
        )


def load(target: str) -> BaseConsumer:
    check(target)
    module, _, name = target.partition(":")
    found: object = import_module(module)
    consumers = [each for each, value in vars(found).items() if isinstance(value, BaseConsumer)]
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, BaseConsumer):
        raise ConfigurationError(f"{target} is not a Consumer. That module has: {', '.join(consumers) or 'none'}.")
    return found


def run(consumers: list[BaseConsumer]) -> None:
    """For a command that owns its process."""
    # Buffered events live long enough to cause full collections, and each would walk the application's own objects.
    gc.collect()
    gc.freeze()
    consumers[0].run() if len(consumers) == 1 else run_together(consumers)
