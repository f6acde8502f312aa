"""Classifying a statement by its verb, for the session, the proxy and the admin tools."""

import re

DML_VERBS = ("SELECT", "WITH", "INSERT", "REPLACE", "UPDATE", "DELETE", "(")
"""The verbs of the statements that the planner handles. Any other statement is a command."""
DEFINITION_VERBS = ("CREATE", "ALTER", "DROP", "RENAME")
"""The DDL verbs that are followed by an object kind."""
DDL_VERBS = (*DEFINITION_VERBS, "TRUNCATE")
TRANSACTION_VERBS = ("BEGIN", "START", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE")
"""The verbs that control a local transaction. XA is not among them."""
EXPLAIN_VERBS = ("EXPLAIN", "DESCRIBE", "DESC")
MAINTENANCE_VERBS = ("ANALYZE", "OPTIMIZE", "CHECK")
READ_ONLY_COMMAND_VERBS = (*TRANSACTION_VERBS, "SET", "USE", "SHOW", "DO", "TABLE")
"""The verbs of the commands that write no table themselves."""
PROGRAM_KINDS = ("TRIGGER", "FUNCTION", "PROCEDURE")
"""The object kinds that are stored programs."""

_VERB = re.compile(r"(?s)(?:\s|/\*.*?\*/|(?:--|#)[^\n]*)*+(\(|\w+)")


def get_verb(sql: str) -> str:
    """Return the first keyword of `sql` in upper case, `(` for a parenthesized query, or an empty string.

    Leading comments are skipped, so executable comments must already be unwrapped. The rest of `sql` is not read.
    """
    match = _VERB.match(sql)
    return match[1].upper() if match else ""
