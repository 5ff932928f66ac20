"""How the outbox is doing.

Each process leaves a `heartbeat` in the database. The `collector` reads those, the tables, the `incidents` and each
consumer's `lag` into a `snapshot`. `outbox status`, the dashboard and the `metrics` all show that, and `problems` picks
out what needs attention. The `server` serves the metrics and answers health probes. A `trace` follows one event.
"""
