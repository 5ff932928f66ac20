"""The step of a Django migration that installs the schema."""

from django.db import Error, router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState

from outbox import settings
from outbox.db import database
from outbox.errors import SchemaError
from outbox.migrations import steps


class InstallSchema(Operation):
    """Bring the schema up to `version`. One that is there, or newer, is left alone.

    Like any operation, it runs on each database that `migrate` is asked for and the routers allow.
    """

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Install version {self.version} of the outbox schema"

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        """There are no models."""

    def database_forwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *_: object, **__: object
    ) -> None:
        connection = schema_editor.connection
        if connection.vendor != "postgresql" or not router.allow_migrate(connection.alias, app_label):
            return
        statement = settings.for_recording().qualify(steps.statement(steps.up_to(self.version)))
        try:
            schema_editor.execute(statement, params=None)
        except Error as error:  # its own text would bury the reason under the whole statement
            raise SchemaError(database.describe(error)) from None

    def database_backwards(self, *_: object, **__: object) -> None:
        """The schema stays, since it may hold events that have not been published."""
