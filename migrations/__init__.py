"""The schema's one source, as SQL files (see catalog.py), and the ways to apply them."""

from outbox.migrations.revisions import include_name, install
from outbox.migrations.runner import check, migrate, script

__all__ = ["check", "include_name", "install", "migrate", "script"]
