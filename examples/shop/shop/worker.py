"""The shop's one consumer. Each module registers its own handlers on it."""

from outbox.consumers import Consumer

consumer = Consumer("shop")
