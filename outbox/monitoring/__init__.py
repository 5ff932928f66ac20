"""How the outbox is doing.

Each process leaves a `heartbeat` in the database. The `collector` reads those, the tables and each consumer's `lag`
into a `snapshot`, which `outbox status`, the dashboard and the `metrics` all show. The `server` answers health probes.
"""
