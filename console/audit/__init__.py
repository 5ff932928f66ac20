"""Reconcile the database, the topics and the processed events.

`run` copies the `sent` table and each topic's `log` to a `scratch` file, and compares them there: for `missing` events
and for `order`. Meanwhile `handling` asks what the consumers did with each message, and `stateless` looks for events
that no table accounts for. `repair` queues again what the `report` says is gone, which may close some `incidents`.
"""
