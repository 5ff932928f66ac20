"""Reconcile the database, the topics and the processed events.

`run` copies the sent events from the `tables`, and each `topic_log`, to a `scratch` file. There it compares them, for
`missing` events and for `order`. Meanwhile a `consumer_check` asks what each consumer did with each message, and
`no_state` looks for events that no table accounts for. `repair` queues again what the `report` says is gone, which may
close some of the consumers' `incidents`.
"""
