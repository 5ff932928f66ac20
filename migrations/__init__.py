"""The schema's one source, as numbered SQL files, and their runner."""

from outbox.migrations.runner import check, migrate, script

__all__ = ["check", "migrate", "script"]
