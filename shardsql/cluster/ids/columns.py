"""Compatibility between id generators and column types."""

from typing import Literal

from shardsql.error_codes import ER_AUTOINC_READ_FAILED
from shardsql.errors import OperationalError
from shardsql.metadata.catalog import ColumnType, Table
from shardsql.metadata.schema import Child, IdGeneratorName, Sharded

UuidFormat = Literal["dashed", "hex", "bytes"]

_UUID_TYPES = "CHAR(36), CHAR(32), BINARY(16) or MariaDB's UUID"


def get_generator_name(table: Table) -> IdGeneratorName:
    return table.layout.ids if isinstance(table.layout, Sharded | Child) else "segment"


def get_id_type(table: Table) -> ColumnType:
    assert table.id_column is not None
    return table.id_column.type


def get_uuid_format(column: ColumnType) -> UuidFormat | None:
    """Return the format in which `column` stores a UUID, or None if it can't hold one."""
    size = column.size or 255  # TEXT and BLOB types declare none, and the smallest holds this much.
    if column.kind == "uuid":
        return "dashed"
    if column.kind == "text" and size >= 32:
        return "dashed" if size >= 36 else "hex"
    # A longer BINARY would pad the value, and the row would not be found by the id that we reported.
    if column.kind == "binary" and (size == 16 or (size > 16 and column.name != "binary")):
        return "bytes"
    return None


def get_id_column_error(table: Table) -> str | None:
    """Return the reason that `table` can't store its generator's ids, with a workaround; or None if it can."""
    generator, column = get_generator_name(table), table.id_column
    if generator == "uuid":
        return _get_uuid_column_error(table)
    if column is None:
        return None
    actual = f"column {table.name}.{column.name} is {column.type.sql}"
    if auto := next((other for other in table.columns if other.auto_increment and other != column), None):
        return f"column {table.name}.{auto.name} is AUTO_INCREMENT, but `id_column` names {column.name}; drop one"
    if column.nullable or column.generated:
        return f"column {table.name}.{column.name} is the `id_column`; make it a plain NOT NULL column"
    if generator == "snowflake" and column.type.name != "bigint":
        return f"{actual}, but snowflake ids need 63 bits; make it BIGINT, or use `ids: segment`"
    if column.type.kind != "integer":
        return f"{actual}, but {generator} ids are integers; make it INT or BIGINT"
    return None


def _get_uuid_column_error(table: Table) -> str | None:
    column = table.id_column
    if auto_column := next((other for other in table.columns if other.auto_increment), None):
        return (
            f"column {table.name}.{auto_column.name} is AUTO_INCREMENT, which `ids: uuid` cannot fill;"
            f" use `ids: segment`, or drop AUTO_INCREMENT and make the primary key {_UUID_TYPES}"
        )
    if column is None:
        return f"table {table.name} has no column for `ids: uuid`; make its primary key {_UUID_TYPES}"
    if get_uuid_format(column.type) is None:
        return f"column {table.name}.{column.name} is {column.type.sql}, which no uuid fits; make it {_UUID_TYPES}"
    return None


def build_exhausted_error(table: Table) -> OperationalError:
    column = get_id_type(table)
    workaround = "" if column.name == "bigint" else "; make it BIGINT"
    return OperationalError(
        ER_AUTOINC_READ_FAILED,
        f"Failed to read auto-increment value: table {table.name} has run out of ids that fit {column.sql}{workaround}",
    )
