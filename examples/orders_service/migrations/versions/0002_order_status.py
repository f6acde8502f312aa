"""Give orders a status."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade():
    op.add_column("orders", sa.Column("status", sa.String(20), nullable=False, server_default="new"))


def downgrade():
    op.drop_column("orders", "status")
