"""SQLAlchemy's dialect compliance suite."""

import pymysql
from sqlalchemy.testing import suite
from sqlalchemy.testing.suite import *  # noqa: F403 (that is how the suite is included)

import shardsql


class ServerSideCursorsTest(suite.ServerSideCursorsTest):
    def _is_server_side(self, cursor):
        """The suite knows only the drivers that come with SQLAlchemy."""
        return isinstance(cursor, shardsql.SSCursor | pymysql.cursors.SSCursor)
