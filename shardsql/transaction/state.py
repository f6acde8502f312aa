"""The states of a transaction."""

from enum import Enum


class TransactionState(Enum):
    """A transaction's state. Only `Transaction` changes it.

    IDLE -> ACTIVE or SINGLE_STATEMENT -> COMMITTING -> IDLE; an application's XA transaction goes ACTIVE -> PREPARED ->
    IDLE. A rollback leads from any state to IDLE, and a failure to IDLE or ABORTED.
    """

    IDLE = "idle"
    """No transaction has been begun. Without autocommit, an implicit one is open in this state."""
    ACTIVE = "active"
    """Begun by BEGIN, AND CHAIN or XA START."""
    SINGLE_STATEMENT = "single statement"
    """Begun by `Transaction.atomic`, for one autocommit statement."""
    PREPARED = "prepared"
    """Prepared by the application's XA PREPARE."""
    COMMITTING = "committing"
    """The commit is being sent, so its outcome is unknown if it is interrupted."""
    ABORTED = "aborted"
    """Rolled back by a failure. Statements are rejected until the application ends the transaction."""

    def __init__(self, value: str) -> None:
        self.is_explicit = value in ("active", "single statement", "prepared")
        """Whether the transaction is open regardless of autocommit. Precomputed, since every statement reads it."""
