"""One module for each `outbox` command."""
