"""Adds the indexes behind the lists' filters. No row changes."""

from alembic import op

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.create_index("actions_across_workflows", "actions", ["status", "number"])
    op.create_index("workflows_by_template", "workflows", ["template", "tenant", "number"])
    op.create_index("capsules_by_status", "capsules", ["status", "tenant", "number"])
    op.create_index("sessions_by_model", "sessions", ["model", "tenant", "number"])
