"""A small monolith whose background work all goes through the outbox."""

from shop import mail, orders, reports, settlements  # importing them registers their handlers
from shop.app import create_app
from shop.worker import consumer

__all__ = ["consumer", "create_app", "mail", "orders", "reports", "settlements"]
