"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _study() -> sa.Column[int]:
    return sa.Column("study_id", sa.Integer, sa.ForeignKey("autotune_studies.id"), primary_key=True)


def _number() -> sa.Column[int]:
    return sa.Column("number", sa.Integer, primary_key=True)


def _record() -> sa.Column[object]:
    return sa.Column("record", sa.JSON, nullable=False)


def upgrade() -> None:
    op.create_table(
        "autotune_studies",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(512), nullable=False, unique=True),
        sa.Column("updated", sa.Float, nullable=False),
        sa.Column("engine_version", sa.Text, nullable=False),
        sa.Column("hardware", sa.Text, nullable=False),
        sa.Column("workload_hash", sa.String(64), nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("setup", sa.JSON),
        sa.Column("activity", sa.Text),
    )
    op.create_table(
        "autotune_launches",
        _study(),
        _number(),
        sa.Column("boot_id", sa.String(64), nullable=False),
        sa.Column("ended", sa.Boolean, nullable=False),
        _record(),
    )
    op.create_table(
        "autotune_trials", _study(), _number(), sa.Column("state", sa.String(16), nullable=False), _record()
    )
    op.create_table("autotune_checks", _study(), _number(), _record())
    op.create_table(
        "autotune_requests",
        _study(),
        sa.Column("owner", sa.String(8), primary_key=True),
        _number(),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("line", sa.BigInteger, nullable=False),
        sa.Column("due", sa.Float, nullable=False),
        sa.Column("lag", sa.Float, nullable=False),
        sa.Column("ttft", sa.Float),
        sa.Column("e2e", sa.Float, nullable=False),
        sa.Column("prompt_tokens", sa.Integer, nullable=False),
        sa.Column("output_tokens", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("cut_off", sa.Boolean, nullable=False),
    )
    op.create_table("autotune_front", _study(), sa.Column("trial", sa.Integer, primary_key=True))
