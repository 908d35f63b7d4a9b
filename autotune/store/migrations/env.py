"""Alembic runs this with the connection that `autotune.store.database` hands it."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    version_table="autotune_alembic_version",
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
