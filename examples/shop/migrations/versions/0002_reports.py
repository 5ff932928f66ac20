"""Add reports."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "reports",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("title", sa.String, nullable=False),
        sa.Column("email", sa.String, nullable=False),
        sa.Column("requested_at", sa.DateTime(timezone=True), nullable=False, server_default=sa.func.now()),
        sa.Column("last_order", sa.Integer, nullable=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("done", sa.Integer, nullable=False),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("event_id", sa.Uuid, nullable=False),
    )
    op.create_table(
        "report_pages",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("report_id", sa.Uuid, sa.ForeignKey("reports.id"), nullable=False, index=True),
        sa.Column("csv", sa.String, nullable=False),
    )


def downgrade() -> None:
    op.drop_table("report_pages")
    op.drop_table("reports")
