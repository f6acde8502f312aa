"""Parsing and rewriting the output of SHOW CREATE TABLE, as printed under an empty sql_mode."""

import functools
import re
from typing import Literal, NamedTuple

from shardsql.metadata.catalog import Column, ForeignKey, quote_ident, quote_idents
from shardsql.sql.lexer import get_lexer
from shardsql.sql.token_stream import TokenStream

DEFAULT_LEXER = get_lexer("")
_IMPLICIT_TABLESPACE = " TABLESPACE = `innodb_system` ENGINE = InnoDB"
"""MySQL prints this for a partition under innodb_file_per_table=0, and rejects it in CREATE TABLE."""
_KEY_KINDS: dict[str, Literal["unique", "key", "search"]] = {
    "PRIMARY": "unique",
    "UNIQUE": "unique",
    "KEY": "key",
    "FULLTEXT": "search",
    "SPATIAL": "search",
    "VECTOR": "search",
}


class TableElement(NamedTuple):
    """One column, key or constraint of a table definition."""

    kind: Literal["column", "unique", "key", "search", "foreign", "other"]
    name: str
    text: str


class TableDefinition:
    """A parsed SHOW CREATE TABLE statement."""

    def __init__(self, text: str) -> None:
        stream = TokenStream(text, DEFAULT_LEXER)
        stream.skip_to("(")
        stream.expect("(")
        self.elements = stream.read_list(lambda: _read_element(stream))
        stream.expect(")")
        options = text[stream.previous_end :].replace(_IMPLICIT_TABLESPACE, " ENGINE = InnoDB")
        counter = re.search(r" AUTO_INCREMENT=(\d+)", DEFAULT_LEXER.mask_quoted(options))
        self.next_id = int(counter[1]) if counter else None
        self.options = options[: counter.start()] + options[counter.end() :] if counter else options

    def build_create_statement(self, name: str, foreign_keys: list[str] | None = None) -> str:
        """Return CREATE TABLE for a table called `name`. If given, `foreign_keys` replace the definition's own."""
        elements = [element.text for element in self.elements if foreign_keys is None or element.kind != "foreign"]
        return (
            f"CREATE TABLE {quote_ident(name)} (\n  "
            + ",\n  ".join(elements + (foreign_keys or []))
            + f"\n){self.options}"
        )

    def get_keys(self) -> dict[str, str]:
        """Return the text of each key, by key name."""
        return {element.name: element.text for element in self.elements if element.kind in _KEY_KINDS.values()}

    def get_check_names(self) -> list[str]:
        return [
            element.name
            for element in self.elements
            if element.kind == "other" and element.text.startswith("CONSTRAINT")
        ]

    def get_column_text(self, name: str) -> str:
        return next(element.text for element in self.elements if element.kind == "column" and element.name == name)

    def parse_foreign_keys(self, table: str) -> tuple[tuple[ForeignKey, str | None], ...]:
        """Return each foreign key of `table` with its parent's database, or with None if that is the same database."""
        return tuple(_parse_foreign_key(table, element.text) for element in self.elements if element.kind == "foreign")

    def build_staging_body(self, with_keys: bool, id_column: Column | None, extra_elements: str) -> str:
        """Return the body of CREATE TEMPORARY TABLE for a staging copy of this table.

        Without `with_keys`, the table accepts any rows and leaves a missing id NULL.
        """
        elements = []
        for kind, name, text in self.elements:
            if (
                id_column
                and (kind, name) == ("column", id_column.name)
                and not (with_keys and id_column.auto_increment)
            ):
                default = " DEFAULT (LEFT(SHA2(UUID(), 256), 16))" if with_keys else " NULL"
                if with_keys and id_column.type.kind == "integer":
                    default = f" NOT NULL AUTO_INCREMENT, KEY _generated ({quote_ident(name)})"
                visibility = " INVISIBLE" if id_column.invisible else ""
                elements.append(f"{quote_ident(name)} {id_column.type.declaration}{visibility}{default}")
            elif kind in ("column", "other") or (with_keys and kind in ("unique", "key")):
                elements.append(text)
        collation = re.findall(r" (?:DEFAULT CHARSET|COLLATE)=\w+", DEFAULT_LEXER.mask_quoted(self.options))
        return f"({', '.join([*elements, extra_elements])}) ENGINE=InnoDB{''.join(collation)}"


parse_definition = functools.lru_cache(maxsize=512)(TableDefinition)


def set_auto_increment(definition: str, next_id: int | None) -> str:
    """Return `definition` with AUTO_INCREMENT set to `next_id`.

    The option goes first, because partitions must stay last.
    """
    if not next_id:
        return definition
    options = parse_definition(definition).options
    return f"{definition.removesuffix(options)} AUTO_INCREMENT={next_id}{options}"


def format_foreign_key(key: ForeignKey, parent_database: str | None) -> str:
    """Return the CONSTRAINT clause that declares `key`."""
    parent = f"{quote_ident(parent_database)}.{quote_ident(key.parent)}" if parent_database else quote_ident(key.parent)
    return (
        f"CONSTRAINT {quote_ident(key.name)} FOREIGN KEY ({quote_idents(key.columns)}) REFERENCES {parent}"
        f" ({quote_idents(key.parent_columns)})"
        + "".join(
            f" ON {event} {action}"
            for event, action in (("DELETE", key.on_delete), ("UPDATE", key.on_update))
            if action != "RESTRICT"
        )
    )


def _read_element(stream: TokenStream) -> TableElement:
    start, first_keyword = stream.next_start, stream.keyword
    kind: Literal["column", "unique", "key", "search", "foreign", "other"] = "other"
    name = "PRIMARY"
    if not first_keyword:
        kind, name = "column", stream.read_name()
    elif first_keyword in _KEY_KINDS:
        stream.skip_to("KEY")
        stream.expect("KEY")
        kind, name = _KEY_KINDS[first_keyword], name if first_keyword == "PRIMARY" else stream.read_name()
    elif stream.accept("CONSTRAINT"):
        name = stream.read_name()
        kind = "foreign" if stream.keyword == "FOREIGN" else "other"
    stream.skip_to(",")
    # Slice up to the comma, to keep a trailing /*!80023 INVISIBLE */.
    return TableElement(kind, name, stream.sql[start : stream.next_start].rstrip())


def _parse_foreign_key(table: str, text: str) -> tuple[ForeignKey, str | None]:
    stream = TokenStream(text, DEFAULT_LEXER)
    stream.expect("CONSTRAINT")
    name = stream.read_name()
    stream.expect("FOREIGN", "KEY")
    columns = stream.read_parenthesized(stream.read_name)
    stream.expect("REFERENCES")
    parent, parent_columns = stream.read_table_name(), stream.read_parenthesized(stream.read_name)
    actions = {}
    while stream.accept("ON"):
        event = stream.accept_any("DELETE", "UPDATE")
        actions[event] = " ".join(stream.skip_to("ON"))
    on_delete, on_update = (actions.get(event, "RESTRICT") for event in ("DELETE", "UPDATE"))
    return ForeignKey(name, table, columns, parent.name, parent_columns, on_delete, on_update), parent.database


def extract_view_query(definition: str) -> str:
    """Return the SELECT statement in `definition`, the output of SHOW CREATE VIEW."""
    stream = TokenStream(definition, DEFAULT_LEXER)
    stream.skip_to("VIEW")
    stream.expect("VIEW")
    stream.read_table_name()
    names = stream.read_parenthesized(stream.read_name) if stream.keyword == "(" else ()
    stream.expect("AS")
    query = re.sub(r" WITH (CASCADED|LOCAL) CHECK OPTION$", "", definition[stream.next_start :])
    has_unlimited_order = stream.skip_to("ORDER")[-1:] and stream.accept("ORDER") and "LIMIT" not in stream.skip_to()
    if has_unlimited_order:  # Without a LIMIT, MariaDB drops a derived table's order, though not a view's.
        query += " LIMIT 18446744073709551615"
    return f"WITH _view ({quote_idents(names)}) AS ({query}) SELECT * FROM _view" if names else query
