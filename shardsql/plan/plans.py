"""Immutable plan types. Their SQL is in templates, where `{db}` is a library's database."""

from dataclasses import dataclass, field
from enum import Enum

from shardsql.metadata.catalog import ColumnType, Table
from shardsql.rules import Rule
from shardsql.sql.templates import Template


@dataclass(frozen=True, slots=True)
class Domain:
    """A mapping from a column's value to a library. Equal values in one domain are in one library."""

    rule: str
    family: object
    index: str | None
    """The global index to look the value up in, or None if the value is the shard key."""
    type: ColumnType = field(compare=False)
    inherited: bool = field(default=False, compare=False)
    """Whether the index belongs to the parent table. A row may still exist after its parent is deleted."""
    split: Rule | None = field(default=None, compare=False)
    """The split rule, if the domain maps to a part of a split table. `rule` then only identifies the function."""


@dataclass(frozen=True, slots=True)
class KeyConstraint:
    """The column equals one of `values`, or a member of the list literal at `slot`."""

    domain: Domain
    values: tuple[Template, ...] = ()
    slot: int | None = None
    position: int | None = None
    """The column's index in each member, if the members are rows."""


@dataclass(frozen=True, slots=True)
class RangeConstraint:
    """The column is between `low` and `high`. None means unbounded."""

    domain: Domain
    low: Template | None
    high: Template | None


@dataclass(frozen=True, slots=True)
class AllOf:
    """The conjunction of constraints."""

    parts: tuple[Constraint, ...]


@dataclass(frozen=True, slots=True)
class AnyOf:
    """The disjunction of constraints."""

    parts: tuple[Constraint, ...]


Constraint = KeyConstraint | RangeConstraint | AllOf | AnyOf


class DatanodeTarget(Enum):
    """Where a statement runs when it references no sharded table."""

    HOME = "the home datanode"
    ANY = "any datanode"
    EVERY = "every datanode"


@dataclass(frozen=True, slots=True)
class PartTarget:
    """The split tables that a statement reads. It runs once for each part number, on that part of each table."""

    tables: tuple[Table, ...]
    constraint: Constraint | None


@dataclass(frozen=True, slots=True)
class LibraryTarget:
    """The libraries of `rule` that satisfy `constraint`."""

    rule: str
    constraint: Constraint | None = None
    key_lists: tuple[KeyConstraint, ...] = ()
    """The IN lists of which each library needs only its own members."""
    parts: PartTarget | None = None


RouteTarget = DatanodeTarget | LibraryTarget


@dataclass(frozen=True, slots=True)
class SideEffects:
    """A statement's changes to connection state, which must be read back from the server that ran it."""

    variables: tuple[str, ...] = ()
    found_rows: bool = False
    insert_id: bool = False
    """Whether the server may set LAST_INSERT_ID()."""

    def __bool__(self) -> bool:
        return bool(self.variables) or self.found_rows or self.insert_id


@dataclass(frozen=True, slots=True)
class Route:
    """The user's statement with physical table names. It is correct whenever `target` resolves to one library."""

    target: RouteTarget
    sql: Template
    is_write: bool = False
    needs_home: bool = False
    can_scatter: bool = False
    """Whether the write is also correct when it runs in each of several libraries."""
    can_speculate: bool = False
    """Whether finding a row proves that the library was correct, so that the global index is read only after a miss."""
    needs_gap_locks: bool = False
    """Whether this is a broadcast write whose copies could diverge under READ COMMITTED."""
    ends_with_where: bool = False
    """Whether a further condition can be appended to the write's text with AND."""


@dataclass(frozen=True, slots=True)
class Output:
    """One output column of a selection."""

    sql: Template
    type: ColumnType | None = None
    """The column's type, or None if only the server can determine it."""
    merge_function: str = ""
    """The aggregate that combines this column's partial results."""


@dataclass(frozen=True, slots=True)
class RowLimit:
    """The count and offset of a LIMIT clause."""

    count: Template
    offset: Template = "0"


@dataclass(frozen=True, slots=True)
class SemiJoinFilter:
    """A filter that fetches only the rows whose `column` equals a value at `position` of the earlier `gather`."""

    column: Template
    type: ColumnType
    gather: str
    position: int
    domain: Domain | None
    output_index: int | None
    """The index of `column` among the outputs, if they are plain columns of one table."""
    table_rows: float


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """A SELECT that each library runs over its own rows. Its columns are named _c0, _c1..."""

    target: RouteTarget
    outputs: tuple[Output, ...]
    body: Template
    """The clauses from FROM to HAVING. The `{reduce}` field takes semi-join conditions."""
    options: Template = "SELECT "
    groups: tuple[Template, ...] | None = None
    """The GROUP BY terms, if the outputs are partial aggregates."""
    order: tuple[tuple[int, bool], ...] = ()
    """The output index of each sort term, and whether it is descending."""
    limit: RowLimit | None = None
    lock: str = ""
    can_wrap_outputs: bool = True
    """Whether no clause references the outputs, so that they can be wrapped in place."""
    grouped: bool = False
    """Whether the body has GROUP BY or HAVING, which may use the outputs' names."""
    counts_distinct: bool = False
    """Whether only the number of distinct values of the single integer output is needed."""
    replicated: tuple[str, ...] = ()
    """The names of the gathers whose rows are sent to the libraries with the query."""
    star_columns: tuple[Template, ...] = ()
    """The expansion of `*`, if the selection reads one table and references no output by name."""


@dataclass(frozen=True, slots=True)
class Gather:
    """A fetch of rows that replace a table or a query, as the template field `name`."""

    name: str
    description: str
    selection: Selection
    columns: tuple[str, ...]
    semi_joins: tuple[SemiJoinFilter, ...] = ()
    join_columns: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class SkipLockedPlan:
    """How to lock the chosen rows for SKIP LOCKED with LIMIT, so that no more rows are locked than are returned."""

    identity: tuple[Output, ...]
    body: Template
    """The selection's body without index hints, which would make it scan other rows."""


@dataclass(frozen=True, slots=True)
class Scatter:
    """A plan in which Python only concatenates or merges the libraries' rows, and applies LIMIT."""

    gathers: tuple[Gather, ...]
    selection: Selection
    labels: tuple[str, ...]
    """The result's column names. Any further outputs are only for sorting."""
    skip_locked: SkipLockedPlan | None = None
    indexed_order: bool = False
    """Whether an index covers the sort keys, so that they can be fetched before the rows."""


@dataclass(frozen=True, slots=True)
class Combine:
    """A plan in which one server runs the rest of the query over gathered rows."""

    gathers: tuple[Gather, ...]
    sql: Template
    reason: str


@dataclass(frozen=True, slots=True)
class StagedWrite:
    """A write that runs on staging copies of the rows that it may change. The differences are then applied."""

    gathers: tuple[Gather, ...]
    targets: tuple[tuple[Table, str], ...]
    """Each table written, with the name of the gather that holds its rows."""
    sql: Template | None
    """The statement to run on the staging tables, or None for a DELETE of exactly the gathered rows."""
    ignore: bool
    reason: str
    constants: tuple[tuple[str, Template], ...] = ()
    """The (column, literal) pairs of an UPDATE that only assigns literals to exactly the gathered rows."""
    row_order_sql: Template = ""
    """A query for the first target's `_row` values in a server's processing order.

    It is empty unless a self-referencing key makes the order significant.
    """


@dataclass(frozen=True, slots=True)
class StagedInsert:
    """An INSERT whose rows are evaluated in a staging table and then written to their libraries."""

    gathers: tuple[Gather, ...]
    table: Table
    verb: Template
    """INSERT [IGNORE] INTO, or REPLACE INTO."""
    body: Template
    on_duplicate: Template
    returning: Template
    ignore: bool
    fails_on_duplicate: bool
    """Whether a duplicate key is an error."""
    reason: str
    columns: tuple[str, ...]
    rows: tuple[Template, ...]
    """Each parenthesized VALUES row, unless the rows were extracted from the statement's fingerprint."""
    references_query: bool
    """Whether ON DUPLICATE KEY UPDATE reads columns of the query's tables."""
    needs_intermediate_states: bool
    """Whether the intermediate state of a row that is written twice can violate a key or fire a trigger."""


@dataclass(frozen=True, slots=True)
class Distribute:
    """An INSERT ... VALUES that is split into one statement per library, if the rows' keys are plain literals."""

    table: Table
    verb: Template
    columns: tuple[str, ...]
    rows: tuple[tuple[Template, ...], ...] | None
    """The values of each row, or None if the rows were extracted from the statement's fingerprint."""
    suffix: Template
    fails_on_duplicate: bool


@dataclass(frozen=True, slots=True)
class Rewrite:
    """An equivalent statement in which views and information_schema tables are replaced by their queries."""

    sql: Template


@dataclass(frozen=True, slots=True)
class Plan:
    """A statement's direct strategy and properties. If the strategy doesn't apply, a DistributedPlan is built."""

    strategy: Route | Distribute | Rewrite | None
    definition_versions: tuple[int, ...]
    """The versions of the definitions that the plan relies on."""
    pinned_literals: tuple[int, ...]
    effects: SideEffects
    reads_clock: bool
    is_write: bool
    lock_clause: str = ""
    """The locking clause for global index lookups, if the statement reads the latest committed rows."""
    reusable: bool = True
    pins_home_connection: bool = False
    """Whether the statement leaves state, such as a named lock, on the connection to the home datanode."""


@dataclass(frozen=True, slots=True)
class DistributedPlan:
    """The plan of a statement that needs more than one library."""

    strategy: Scatter | Combine | StagedWrite | StagedInsert
    validation_sql: Template | None
    """The statement over the empty model tables, which gives the errors and column names of a single server."""
    allow_invalid_dates: bool
    """Whether the plan's statements may run under an sql_mode that accepts invalid dates (see dates.py)."""
