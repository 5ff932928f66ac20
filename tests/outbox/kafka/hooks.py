"""OAuth hooks, for outbox.toml to name, and a consumer for `outbox consume`."""

from outbox.consumers import Consumer
from tests.support.secured import unsigned_token

SECRET = "the-clients-secret"

consumer = Consumer("onlooked")


@consumer.handler("onlooked")
def ignore(event, session):
    pass


def token():
    return unsigned_token()


def broken():
    raise PermissionError(f"The provider refuses {SECRET}")
