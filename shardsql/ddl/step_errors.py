"""Recognizes the errors that a DDL step raises when it is repeated after an interruption."""

from shardsql.error_codes import (
    ER_BAD_TABLE_ERROR,
    ER_CANT_CREATE_TABLE,
    ER_CANT_DROP_FIELD_OR_KEY,
    ER_DUP_KEY,
    ER_DUP_KEYNAME,
    ER_FK_DUP_NAME,
    ER_NO_SUCH_TABLE,
    ER_PROCACCESS_DENIED_ERROR,
    ER_SP_ALREADY_EXISTS,
    ER_SP_DOES_NOT_EXIST,
    ER_TABLE_EXISTS_ERROR,
    ER_TRG_ALREADY_EXISTS,
    ER_TRG_DOES_NOT_EXIST,
    ER_WRONG_OBJECT,
)
from shardsql.errors import Error, get_error_code, get_error_message
from shardsql.metadata.placement import DdlStep

# A table, key, foreign key, trigger or routine already exists, or is already dropped.
_ALREADY_APPLIED_CODES = (
    ER_DUP_KEY,
    ER_TABLE_EXISTS_ERROR,
    ER_BAD_TABLE_ERROR,
    ER_DUP_KEYNAME,
    ER_CANT_DROP_FIELD_OR_KEY,
    ER_NO_SUCH_TABLE,
    ER_SP_ALREADY_EXISTS,
    ER_SP_DOES_NOT_EXIST,
    ER_TRG_ALREADY_EXISTS,
    ER_TRG_DOES_NOT_EXIST,
    ER_FK_DUP_NAME,
)
# The name is a table's and not a view's, or the account may not drop the routine, and so did not create it.
_NEVER_CREATED_CODES = (ER_WRONG_OBJECT, ER_PROCACCESS_DENIED_ERROR)


def is_already_applied(step: DdlStep, error: Error) -> bool:
    """Return whether the `error` of a repeated `step` means that the library is already as the step would leave it."""
    code = get_error_code(error)
    if code == ER_CANT_CREATE_TABLE:  # MariaDB's error for a duplicate foreign key, among other causes.
        return "errno: 121" in get_error_message(error)
    return code in _ALREADY_APPLIED_CODES or (code in _NEVER_CREATED_CODES and step.sql.startswith("DROP"))
