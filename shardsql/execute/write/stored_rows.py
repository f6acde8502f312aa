"""Reading whole rows in order to change them."""

import json
from collections.abc import Iterable, Mapping

from shardsql.codec import json_rows
from shardsql.errors import build_unsupported_error
from shardsql.execute import physical_tables
from shardsql.execute.context import ExecutionContext
from shardsql.execute.write.row_batch import EncodedRow
from shardsql.metadata.catalog import Table


def read_encoded_rows(
    context: ExecutionContext, table: Table, conditions: Mapping[int, Iterable[str]], lock: str, key: str | None = None
) -> list[EncodedRow]:
    """Return the encoded rows of `table` that match each library's `conditions`.

    Each row ends with its library number.
    """
    if context.uses_guards:
        # The statement need not name this table, and a column added to it since must not be lost in a move.
        context.statement.add_guards(table.write_version)
    selected = physical_tables.select_rows(
        context, table, json_rows.build_table_row_encoder(table, context.typed_json), conditions, lock, key
    )
    rows = parse_encoded_rows(context, table, [text for _, (text,) in selected])
    return [[*row, number] for row, (number, _) in zip(rows, selected, strict=True)]


def parse_encoded_rows(context: ExecutionContext, table: Table, texts: list[str]) -> list[EncodedRow]:
    """Parse the JSON `texts` into encoded rows. They are held in memory, so they count towards gather_limit."""
    if None in texts:
        raise build_unsupported_error(
            f"moving a row of {table.name} that is larger than max_allowed_packet", "raise that limit"
        )
    context.gathered_bytes += sum(map(len, texts))
    if context.gathered_bytes > (limit := context.cluster.schema.gather_limit):
        raise build_unsupported_error(
            f"a statement that gathers more than {limit / 2**20:g} MB (here from {table.name})",
            "write fewer rows at a time, or raise gather_limit in schema.yaml",
        )
    context.require_typed_json(
        json_rows.find_sql_values([column.type for column in table.columns], joined := ",".join(texts))
    )
    rows: list[EncodedRow] = json.loads(f"[{joined}]")
    return rows
