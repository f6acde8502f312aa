"""Rewriting views and information_schema tables as subqueries."""

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import View
from shardsql.plan.plans import Rewrite
from shardsql.plan.scopes import PlanningContext, Scopes
from shardsql.plan.sql_rewriter import SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import ParameterizedSql, Template, escape_braces, quote_identifier

_PHYSICAL_ALIAS = "_physical"
_SCHEMA_COLUMNS = ("TABLE_SCHEMA", "CONSTRAINT_SCHEMA", "TRIGGER_SCHEMA", "SCHEMA_NAME")
# The model's tables are empty, so their statistics would be wrong.
_STATISTICS_COLUMNS = frozenset(
    {"TABLE_ROWS", "AVG_ROW_LENGTH", "DATA_LENGTH", "INDEX_LENGTH", "DATA_FREE", "CARDINALITY", "AUTO_INCREMENT"}
)


def rewrite_views(scopes: Scopes, text: ParameterizedSql, context: PlanningContext) -> Rewrite | None:
    """Return the statement with its views and information_schema tables expanded, or None if it has none."""
    replaced: dict[s.Node, Template] = {}
    statement = scopes.statement
    for node, source in scopes.sources.items():
        if not (isinstance(node, s.TableSource) and source.is_external):
            continue
        view = context.find_relation(node.table)
        if isinstance(view, View) and isinstance(statement, s.Write) and node is statement.source:
            if not view.exists_on_home:
                raise build_unsupported_error(
                    f"writing through the view {view.name}, over sharded or broadcast tables", "write to its tables"
                )
        elif isinstance(view, View):
            replaced[node] = f"({escape_braces(view.select)}) AS {quote_identifier(source.name)}"
        elif _is_information_schema(node) and (query := _build_logical_view(node.table, context)):
            replaced[node] = f"({escape_braces(query)}) AS {quote_identifier(source.name)}"
            replaced |= _rewrite_column_names(scopes, node, context)
    if not replaced:
        return None
    unchanged = {node: text.render(node) for node, source in scopes.sources.items() if source.table}
    return Rewrite(SqlRewriter(scopes, text).render(statement, unchanged | replaced))


def _is_information_schema(node: s.TableSource) -> bool:
    return (node.table.database or "").lower() == "information_schema" and node.alias != _PHYSICAL_ALIAS


def _build_logical_view(table: s.TableName, context: PlanningContext) -> str | None:
    """Return a query over the information_schema `table` that shows the model database as the cluster's."""
    definition = context.describe_table(table)
    columns = {column.name.upper(): column for column in definition.columns} if definition else {}
    schema_column = next((column for column in _SCHEMA_COLUMNS if column in columns), None)
    if schema_column is None:
        return None
    model, logical = f"'{context.placement.model_database}'", f"'{context.placement.name}'"

    def format_item(column: str) -> str:
        if column.endswith("_SCHEMA") or column == schema_column:
            return f"IF({column} = {model}, {logical}, {column}) {column}"
        return f"NULLIF(`{column}`, `{column}`) `{column}`" if column in _STATISTICS_COLUMNS else f"`{column}`"

    items = map(format_item, columns)
    return (
        f"SELECT {', '.join(items)} FROM information_schema.`{table.name}` {_PHYSICAL_ALIAS}"
        f" WHERE {schema_column} = {model}"
    )


def _rewrite_column_names(scopes: Scopes, node: s.TableSource, context: PlanningContext) -> dict[s.Node, Template]:
    """Return replacements that drop the `information_schema.` prefix from columns and keep their labels.

    MySQL labels them in upper case, and MariaDB as written.
    """
    replaced: dict[s.Node, Template] = {}
    for child in scopes.statement.walk():
        if isinstance(child, s.Column) and child.table and (child.database or "").lower() == "information_schema":
            replaced[child] = f"{quote_identifier(child.table)}.{quote_identifier(child.name)}"
    block = scopes.block_of[scopes.sources[node]]
    for item in block.node.items if isinstance(block.node, s.Select) else ():
        column = item.expression
        if isinstance(column, s.Column) and item.alias is None and all(source.is_external for source in block.sources):
            qualifier = f"{quote_identifier(column.table)}." if column.table else ""
            label = column.name if context.flavor.is_mariadb else column.name.upper()
            replaced[item] = f"{qualifier}{quote_identifier(column.name)} AS {quote_identifier(label)}"
    return replaced
