"""Install the outbox."""

from alembic import op

import outbox.migrations

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    outbox.migrations.install(op, version=3)


def downgrade() -> None:
    """Its tables stay, because they may hold unsent events."""
