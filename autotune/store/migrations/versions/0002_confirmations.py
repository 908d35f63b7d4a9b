"""A table for confirmations. No row of another table changes here: `Store.upgrade` does that, study by study."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "autotune_confirmations",
        sa.Column("study_id", sa.Integer, sa.ForeignKey("autotune_studies.id"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
