"""Start throwaway servers for the settings that name none, and say how the application can reach them."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from outbox.console.sandbox import sandbox
from outbox.console.sandbox.assembly import lone_broker
from outbox.settings import Settings, fallbacks


class Servers(NamedTuple):
    urls: dict[str, str]  # the settings that name those that were started
    check: Callable[[], None] = lambda: None  # raises if one of them has died
    has_admin_api: bool = True


@contextmanager
def started(settings: Settings) -> Iterator[Servers]:
    """A throwaway database is never paired with a real Kafka, whose groups its consumers would join and move on."""
    if settings.bootstrap_servers:
        settings.require("database_url")
        yield Servers({})
    elif settings.database_url or "database_url" in fallbacks:
        print("No Kafka is set, so a throwaway one is starting.", flush=True)
        with lone_broker() as kafka:
            urls = {"bootstrap_servers": kafka.bootstrap_servers}
            print("Your app needs only the database. Commands such as `outbox status` also need this:")
            _print_exports(urls)
            yield Servers(urls, kafka.check, kafka.kind == "kafka")
    else:
        print("No servers are set, so a throwaway PostgreSQL and Kafka are starting.", flush=True)
        with sandbox(brief=True) as both:
            urls = {"database_url": both.database_url, "bootstrap_servers": both.bootstrap_servers}
            print("Your app must use this database, which is empty and is removed on exit. In its terminal, run:")
            _print_exports(urls)
            yield Servers(urls, both.check, both.broker == "kafka")


def _print_exports(urls: dict[str, str]) -> None:
    print(
        "",
        *(f"export OUTBOX_{name.upper()}={shlex.quote(url)}" for name, url in urls.items()),
        "",
        sep="\n",
        flush=True,
    )
