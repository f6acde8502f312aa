"""Rendering any part of the user's statement as a template, with table names and session functions substituted."""

import re
from collections.abc import Iterable, Mapping

from shardsql.errors import build_unsupported_error
from shardsql.plan.blocks import ColumnRef, Source
from shardsql.plan.functions import SESSION_FUNCTIONS, SESSION_VARIABLES, get_session_variable
from shardsql.plan.keys import get_part_field
from shardsql.plan.scopes import Scopes
from shardsql.sql import ast as s
from shardsql.sql.templates import Edit, ParameterizedSql, Template, quote_identifier

Replacements = Mapping[s.Node, Template]

_MAX_LABEL_BYTES, _MAX_NAME_LENGTH = 255, 64
_MAX_TEMPLATE_LENGTH = 2**25


class SqlRewriter:
    """Renders nodes as templates. With `on_model`, table names refer to the model database."""

    def __init__(
        self, scopes: Scopes, text: ParameterizedSql, *, inline_ctes: bool = False, on_model: bool = False
    ) -> None:
        self.scopes, self.text = scopes, text
        self._inline_ctes = inline_ctes
        """Whether to inline each common table expression, so that any part of the statement is self-contained."""
        self._on_model = on_model
        first: s.Node = scopes.statement
        while isinstance(first, s.Compound) and first.operands:
            first = first.operands[0]
        self._result_items = (
            first.items if isinstance(first, s.Select) else first.returning if isinstance(first, s.Write) else ()
        )

    def render(self, node: s.Node, replaced: Replacements | None = None) -> Template:
        """Return `node` as a template, substituting the nodes in `replaced`."""
        return self.render_span(node.start, node.end, [node], replaced)

    def render_span(
        self, start: int, end: int, nodes: Iterable[s.Node], replaced: Replacements | None = None
    ) -> Template:
        """Return the text from `start` to `end` as a template, rewriting `nodes` and their descendants."""
        edits: list[Edit] = []
        items: list[s.SelectItem] = []
        pending, replaced = list(nodes), replaced or {}
        while pending:
            node = pending.pop()
            if (new_sql := replaced[node] if node in replaced else self._get_substitution(node, replaced)) is not None:
                edits.append((node.start, node.end, new_sql))
                continue
            pending += (child for child in node.iter_children() if not (self._inline_ctes and isinstance(child, s.Cte)))
            if self._inline_ctes and isinstance(node, s.Query | s.Write) and node.ctes:
                edits.append((node.start, node.ctes[-1].end, ""))
            elif isinstance(node, s.TableSource) and node.table not in replaced:
                source = self.scopes.sources[node]
                if source.table and not source.is_external and (source.table.rule or self._on_model):
                    edits.append(
                        (
                            node.table.start,
                            node.table.end,
                            self.render_table_name(source) + self._render_part_alias(source),
                        )
                    )
            elif isinstance(node, s.SelectItem) and node.alias is None:
                items.append(node)
        labels = [
            self._build_label_edit(item, replaced)
            for item in items
            if any(item.start <= e[0] < item.end for e in edits)
        ]
        template = self.text.render_span(start, end, [*edits, *labels])
        if len(template) > _MAX_TEMPLATE_LENGTH:
            raise build_unsupported_error(
                "common table expressions that use each other this often across libraries", "simplify the query"
            )
        return template

    def render_column(self, ref: ColumnRef) -> Template:
        return f"{quote_identifier(ref.source.name)}.{quote_identifier(ref.name)}"

    def get_default_label(self, item: s.SelectItem) -> str:
        """Return the column name that the server would give the original text of `item`."""
        label = item.expression.name if isinstance(item.expression, s.Column) else self.text.get_source_text(item)
        return re.sub("[^\x01-\uffff]", "?", label).encode(errors="replace")[:_MAX_LABEL_BYTES].decode(errors="ignore")

    def render_label(self, item: s.SelectItem) -> Template:
        """Return ` AS <default label>` for `item`, or an empty string if an alias is not allowed."""
        label = self.get_default_label(item)
        if isinstance(item.expression, s.Star) or (len(label) > _MAX_NAME_LENGTH and item not in self._result_items):
            return ""
        return " AS " + quote_identifier(label)

    def _build_label_edit(self, item: s.SelectItem, replaced: Replacements) -> Edit:
        unchanged = isinstance(item.expression, s.Column) and item.expression not in replaced
        return item.end, item.end, "" if unchanged else self.render_label(item)

    def _get_substitution(self, node: s.Node, replaced: Replacements) -> Template | None:
        if isinstance(node, s.Call) and node.name in SESSION_FUNCTIONS and not node.arguments:
            return SESSION_FUNCTIONS[node.name]
        if get_session_variable(node) == "warning_count":
            return "CAST({warning_count} AS UNSIGNED)"
        if self.scopes.context.is_distributed and not self._on_model and (variable := get_session_variable(node)):
            return SESSION_VARIABLES.get(variable)
        if (
            isinstance(node, s.Column | s.Star)
            and node.database
            and node.table
            and self.scopes.context.is_logical_database(node.database)
        ):
            return (
                f"{quote_identifier(node.table)}.{quote_identifier(node.name) if isinstance(node, s.Column) else '*'}"
            )
        source = self.scopes.sources.get(node)
        if self._inline_ctes and source and source.cte and source.query:
            return self.inline_cte(source, self.render(source.query, replaced))
        return None

    def inline_cte(self, source: Source, body: Template) -> Template:
        """Return `body`, the query of the common table expression `source`, as a derived table."""
        cte = source.cte
        assert cte is not None
        if cte.columns or cte.recursive:
            columns = f" ({', '.join(map(quote_identifier, cte.columns))})" if cte.columns else ""
            recursive = " RECURSIVE" if cte.recursive else ""
            body = (
                f"WITH{recursive} {quote_identifier(cte.name)}{columns} AS ({body}) SELECT *"
                f" FROM {quote_identifier(cte.name)}"
            )
        return f"({body}) AS {quote_identifier(source.name)}"

    def render_table_name(self, source: Source) -> Template:
        assert source.table is not None
        if source.table.split and not self._on_model:
            return f"{{db}}.{{{get_part_field(source.table)}}}"
        return ("{db}." if source.table.rule or self._on_model else "") + quote_identifier(source.table.name)

    def _render_part_alias(self, source: Source) -> Template:
        """Return the alias that gives a part its split table's name, or an empty string if none is needed."""
        assert isinstance(source.node, s.TableSource)
        if self._on_model or source.node.alias or not (source.table and source.table.split):
            return ""
        if source.node.partitioned:
            raise build_unsupported_error(
                f"PARTITION on the split table {source.name} without an alias", "give the table an alias"
            )
        return f" AS {quote_identifier(source.name)}"
