"""`outbox dev`. The `session` runs the relay and the dashboard on threads, and never imports the consumers' code.

That runs in a `child` process, which starts at `consuming` and is replaced whenever a file changes.
"""
