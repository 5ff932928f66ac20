import outbox
from outbox.relay import Relay
from outbox.relay.once import drain


def status(ledger, event_id):
    with ledger.connect(autocommit=True) as connection:
        return outbox.status(connection, event_id)


def cancel(ledger, event_id):
    with ledger.connect() as connection:
        return outbox.cancel(connection, event_id)


def publish(settings):
    drain(Relay(settings), patience=60, show=lambda *_: None)
