"""The child's program: import the application's consumers, create their topics, and run them."""

import os
import sys

import msgspec

from outbox.console import options, targets
from outbox.console.dev.child import ORDERS, Orders
from outbox.console.dev.topics import TopicMaker
from outbox.errors import ConfigurationError, OutboxError
from outbox.settings import current


def main() -> None:
    orders = msgspec.json.decode(os.environ.pop(ORDERS), type=Orders)
    if orders.django_path is not None:
        import django

        sys.path[:] = orders.django_path
        django.setup()
    consumers = [targets.load(name) for name in orders.names]
    settings = current()
    options.start_logging(settings)
    for name in ("database_url", "bootstrap_servers", "schema"):
        if name in orders.settings and settings.require(name) != orders.settings[name]:
            raise ConfigurationError(
                f"The application configures another {name} than the relay has. "
                f"Start `outbox dev` with the same in OUTBOX_{name.upper()}, or in outbox.toml."
            )
    if orders.creates_topics:
        TopicMaker(settings).ensure(topic for it in consumers for topic in it.definition.routes.topics)
    targets.run(consumers)


if __name__ == "__main__":
    try:
        main()
    except OutboxError as error:
        sys.exit(f"Error: {error}")
