"""The entry in INSTALLED_APPS."""

from typing import Any

from django.apps import AppConfig
from django.db import connections
from django.db.models.signals import pre_migrate

from outbox import settings
from outbox.django import database


class OutboxConfig(AppConfig):
    name = "outbox.django"
    label = "outbox"

    def ready(self) -> None:
        settings.fallbacks["database_url"] = database.url  # for calls such as dead_letters.find()
        pre_migrate.connect(_install_without_migrations, sender=self)


def _install_without_migrations(sender: AppConfig, using: str, **_: Any) -> None:
    """Test suites turn migrations off and make their tables from the models, but ours have no models."""
    from django.db.migrations.loader import MigrationLoader

    from outbox.django.operations import InstallSchema
    from outbox.migrations import catalog

    if MigrationLoader.migrations_module(sender.label)[0] is None:
        with connections[using].schema_editor() as editor:
            InstallSchema(catalog.newest()).database_forwards(sender.label, editor)
