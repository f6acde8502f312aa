from alembic import context
from sqlalchemy import NullPool, create_engine

from models import DATABASE_URL, Base

if context.is_offline_mode():
    context.configure(url=DATABASE_URL, target_metadata=Base.metadata, literal_binds=True)
    context.run_migrations()
else:
    with create_engine(DATABASE_URL, poolclass=NullPool).connect() as connection:
        context.configure(connection, target_metadata=Base.metadata)
        with context.begin_transaction():
            context.run_migrations()
