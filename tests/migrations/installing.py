from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import NullPool

from outbox import migrations
from outbox.db import database


def install(settings, version, *, after=None, **options):
    """As an Alembic revision does, `after` a statement of its own."""
    with database.engine(settings, poolclass=NullPool).begin() as connection:
        op = Operations(MigrationContext.configure(connection))
        if after:
            op.execute(after)
        migrations.install(op, version=version, **options)
