"""Exceptions. They are PyMySQL's own classes, so an application's handlers keep working."""

from pymysql.err import (
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Warning,  # noqa: A004 (PEP 249 fixes the name)
)

from shardsql.error_codes import ER_LOCK_DEADLOCK, ER_NOT_SUPPORTED_YET, ER_UNKNOWN_ERROR

__all__ = [
    "ClusterError",
    "DataError",
    "DatabaseError",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "NotSupportedError",
    "OperationalError",
    "ProgrammingError",
    "SchemaError",
    "Warning",
]


class SchemaError(InterfaceError):
    """Raised when schema.yaml is unreadable or invalid."""


class ClusterError(OperationalError):
    """Raised when the state of the datanodes does not match the cluster that the schema describes."""

    def __init__(self, *args: object) -> None:
        super().__init__(ER_UNKNOWN_ERROR, args[-1])


def get_error_code(error: BaseException) -> int | None:
    """Return the MySQL error number of `error`, or None if it has none."""
    code = error.args[0] if isinstance(error, Error) and error.args else None
    return code if isinstance(code, int) else None


def get_error_message(error: BaseException) -> str:
    """Return the message of `error`, without its error number."""
    return str(error.args[-1] if get_error_code(error) is not None else error)


def build_unsupported_error(construct: str, workaround: str) -> NotSupportedError:
    """Build the error that names an unsupported `construct` and its `workaround`.

    shardsql raises it instead of returning a result that might be wrong.
    """
    return NotSupportedError(ER_NOT_SUPPORTED_YET, f"shardsql does not support {construct}; {workaround}")


def build_retryable_error(cause: str) -> OperationalError:
    """Build a deadlock error (1213) for `cause`, which tells the application to retry the transaction."""
    return OperationalError(ER_LOCK_DEADLOCK, f"{cause}; try restarting transaction")
