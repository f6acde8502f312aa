"""Table and view definitions, with the details that routing needs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from shardsql.metadata.schema import Broadcast, Child, Layout, Sharded, Split

TypeKind = Literal[
    "integer", "decimal", "float", "date", "datetime", "timestamp", "time", "year",
    "text", "binary", "enum", "set", "bit", "json", "uuid", "other", "unknown",
]  # fmt: skip
"""Values of an `other` type are copied between servers but never compared by the router. `unknown` ones are neither."""

INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
INET_TYPES = ("inet4", "inet6")
_SPATIAL_TYPES = (
    "geometry", "point", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon",
    "geomcollection", "geometrycollection",
)  # fmt: skip
_SAME_NAME_KINDS: tuple[TypeKind, ...] = (
    "decimal", "date", "datetime", "timestamp", "time", "year", "enum", "set", "bit", "json", "uuid",
)  # fmt: skip
_KIND_BY_TYPE_NAME: dict[str, TypeKind] = {
    **{kind: kind for kind in _SAME_NAME_KINDS},
    **dict.fromkeys(INTEGER_BITS, "integer"),
    **dict.fromkeys(("float", "double"), "float"),
    **dict.fromkeys(("char", "varchar", "tinytext", "text", "mediumtext", "longtext"), "text"),
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"), "binary"),
    **dict.fromkeys((*_SPATIAL_TYPES, *INET_TYPES, "vector"), "other"),
}


@lru_cache(maxsize=16384)
def quote_ident(name: str) -> str:
    """Quote `name` as a SQL identifier."""
    return "`" + name.replace("`", "``") + "`"


def build_hex_literal(text: str) -> str:
    """Return `text` as a hexadecimal string literal, which has the same value under every sql_mode."""
    return f"_utf8mb4 X'{text.encode().hex()}'"


def quote_idents(names: tuple[str, ...] | list[str]) -> str:
    """Quote `names` as SQL identifiers, separated by commas."""
    return ", ".join(map(quote_ident, names))


@dataclass(frozen=True)
class ColumnType:
    sql: str
    """The type in information_schema's format, such as `decimal(12,2) unsigned`."""
    collation: str | None = None

    @cached_property
    def name(self) -> str:
        return self.sql.replace("(", " ").split()[0]

    @cached_property
    def kind(self) -> TypeKind:
        return _KIND_BY_TYPE_NAME.get(self.name, "unknown")

    @cached_property
    def size(self) -> int | None:
        """The type's first argument: a length, or a fractional-seconds precision."""
        argument = self.sql.partition("(")[2].replace(")", ",").split(",")[0]
        return int(argument) if argument.isdigit() else None

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The minimum and maximum values of an integer type."""
        bits = INTEGER_BITS[self.name]
        return (0, 2**bits - 1) if "unsigned" in self.sql else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @property
    def charset(self) -> str:
        return (self.collation or "binary").partition("_")[0]

    @property
    def declaration(self) -> str:
        if self.collation and self.kind != "json":
            return f"{self.sql} CHARACTER SET {self.charset} COLLATE {self.collation}"
        return self.sql

    @cached_property
    def family(self) -> tuple[TypeKind, str | None]:
        """The type's comparison family. Between columns of one family, `=` compares values without conversion."""
        return self.kind, self.sql if self.kind in ("enum", "set") else self.collation

    @property
    def is_routable(self) -> bool:
        """Whether the router can determine which values of this type are equal."""
        return self.kind in ("integer", "text", "binary", "date", "datetime", "uuid", "enum")

    @property
    def has_insensitive_collation(self) -> bool:
        """Whether strings that differ by more than trailing spaces can compare equal."""
        return self.kind == "text" and not (self.collation or "").endswith("_bin")


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
    nullable: bool = True
    auto_increment: bool = False
    generated: bool = False
    invisible: bool = False
    uses_current_time: bool = False
    """Whether the column's default or ON UPDATE value is the current time."""
    on_update: bool = False
    volatile: bool = False
    """Whether the column's default can differ between evaluations, as UUID() does."""


@dataclass(frozen=True)
class Key:
    """An index of a table."""

    name: str
    columns: tuple[str, ...]
    """The names of the indexed columns. An empty name represents an expression."""
    prefixes: tuple[int | None, ...]
    unique: bool

    @property
    def full_columns(self) -> tuple[str, ...]:
        """The columns that are indexed in full, not by a prefix."""
        return tuple(column for column, prefix in zip(self.columns, self.prefixes, strict=True) if not prefix)


@dataclass(frozen=True)
class ForeignKey:
    name: str
    table: str
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]
    on_delete: str = "RESTRICT"
    on_update: str = "RESTRICT"
    server_enforced: bool = False
    """Whether both rows are always on one server, which then enforces the key. Otherwise the router enforces it."""
    implied: bool = False
    """Whether the key comes from `parent:` in the schema, and is not declared in SQL."""


@dataclass(frozen=True)
class GlobalIndex:
    """A hidden table that maps the values of one unique key to the shard keys of their rows."""

    key: str
    table: str
    columns: tuple[str, ...]


SHARD_KEY_COLUMN = "_shard_key"
"""The column of a global index that holds the shard key."""


@dataclass(frozen=True)
class Table:
    """The definition and layout of a logical table."""

    name: str
    layout: Layout
    columns: tuple[Column, ...]
    keys: tuple[Key, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    indexes: tuple[GlobalIndex, ...] = ()
    definition: str = ""
    """The output of SHOW CREATE TABLE, as a single server would print it."""
    rule: str | None = None
    """The rule whose libraries hold the rows: the table's own, or its first ancestor's."""
    owner: str | None = None
    """For a global index table, the name of the table that it indexes; otherwise None."""
    definition_version: int = 0
    """The version that names the table's guard. It changes whenever routers must discard their cached definition."""
    write_version: int = 0
    """The version that names the guard for writes, which also depend on the tables that reference this one."""
    orphaned: bool = False
    """Whether this is a `parent:` table that still has rows from before its parent was dropped or truncated."""
    counter_id: int = 0
    """The identifier of the table's id counter. It changes when the table is created or truncated."""
    triggers: tuple[tuple[str, str], ...] = ()
    """Each trigger's name and CREATE statement."""

    @cached_property
    def column_positions(self) -> dict[str, int]:
        return {column.name.lower(): position for position, column in enumerate(self.columns)}

    def get_position(self, name: str) -> int:
        return self.column_positions[name.lower()]

    def get_column(self, name: str) -> Column:
        return self.columns[self.get_position(name)]

    @cached_property
    def visible_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if not column.invisible)

    @cached_property
    def unique_keys(self) -> tuple[Key, ...]:
        return tuple(key for key in self.keys if key.unique)

    @cached_property
    def identity_columns(self) -> tuple[str, ...] | None:
        """The columns that uniquely identify every row, or None if there are none."""
        for key in sorted(self.unique_keys, key=lambda key: key.name != "PRIMARY"):
            if all(name and not self.get_column(name).nullable for name in key.columns):
                return key.columns
        return None

    @cached_property
    def key_column(self) -> Column | None:
        """The column that determines a row's library."""
        return self.get_column(self.layout.key) if isinstance(self.layout, Sharded | Child) else None

    @cached_property
    def split(self) -> Split | None:
        return self.layout.split if isinstance(self.layout, Sharded) else None

    @cached_property
    def split_key(self) -> Column | None:
        """The column that determines a row's physical table within its library."""
        return self.get_column(self.split.key) if self.split else None

    @cached_property
    def part_names(self) -> tuple[str, ...]:
        """The names of the table's physical tables."""
        return self.split.rule.libraries if self.split else (self.name,)

    @cached_property
    def id_column(self) -> Column | None:
        """The column that the router fills with generated ids. A single table's server fills its own."""
        if isinstance(self.layout, Sharded | Child) and self.layout.id_column:
            return self.get_column(self.layout.id_column)
        if isinstance(self.layout, Sharded | Child) and self.layout.ids == "uuid":
            primary = [self.get_column(name) for key in self.keys if key.name == "PRIMARY" for name in key.columns]
            others = [column for column in primary if column != self.key_column] or primary
            return next((column for column in others if column.type.kind in ("text", "binary", "uuid")), None)
        if isinstance(self.layout, Sharded | Child | Broadcast):
            return next((column for column in self.columns if column.auto_increment), None)
        return None

    @cached_property
    def parent_foreign_key(self) -> ForeignKey | None:
        """The foreign key that determines the library of a `parent:` table's rows."""
        if not isinstance(self.layout, Child):
            return None
        expected = (self.layout.parent, [self.layout.key.lower()])
        return next(
            (key for key in self.foreign_keys if (key.parent, [c.lower() for c in key.columns]) == expected), None
        )

    @cached_property
    def routing_columns(self) -> tuple[Column, ...]:
        """For a global index table, the key columns that determine an entry's library."""
        return tuple(column for column in map(self.get_column, self.keys[0].full_columns) if column.type.is_routable)

    @cached_property
    def uses_current_time(self) -> bool:
        return any(column.uses_current_time for column in self.columns)


@dataclass(frozen=True)
class View:
    name: str
    select: str
    """The view's query, with every column named."""
    definition: str
    definition_version: int = 0
    exists_on_home: bool = False
    """Whether the view reads only single tables. It then also exists on the home datanode, where it is writable."""
