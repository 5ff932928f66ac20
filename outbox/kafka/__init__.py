"""Kafka clients, as every service and command builds them."""
