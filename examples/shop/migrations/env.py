"""The shop's own history. The outbox's tables have a schema of their own, which autogenerate does not look at."""

from alembic import context

from shop.app import create_app
from shop.models import db

with create_app().app_context(), db.engine.connect() as connection:
    context.configure(connection=connection, target_metadata=db.metadata)
    with context.begin_transaction():
        context.run_migrations()
