"""Human-readable descriptions of plans: what runs where, and why."""

import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import assert_never

from shardsql.metadata.catalog import Table
from shardsql.metadata.placement import Placement
from shardsql.plan.plans import (
    AllOf,
    AnyOf,
    Combine,
    Constraint,
    DatanodeTarget,
    Distribute,
    DistributedPlan,
    Domain,
    Gather,
    KeyConstraint,
    LibraryTarget,
    RangeConstraint,
    Route,
    RouteTarget,
    Scatter,
    Selection,
    StagedInsert,
    StagedWrite,
)
from shardsql.sql.templates import Template

_MAX_LITERAL_LENGTH = 60
_DATANODE_TARGET_REASONS = {
    DatanodeTarget.HOME: "it names no sharded table, and needs what only the home datanode has",
    DatanodeTarget.ANY: "it names no sharded or single table",
    DatanodeTarget.EVERY: "every copy of a broadcast table must change",
}


@dataclass(frozen=True, slots=True)
class Explanation:
    """The description of one plan step, with the steps that supply its input."""

    kind: str
    """One of route, distribute, scatter, combine, staged or gather."""
    does: str
    why: str
    sql: str = ""
    libraries: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The numbers of the libraries that the step may access, by datanode."""
    inputs: tuple[Explanation, ...] = ()


class _PlaceholderFormatter(string.Formatter):
    """A formatter that shows fields with no value until execution as <name>."""

    def get_value(self, key: int | str, args: Sequence[str], kwargs: Mapping[str, str]) -> str:
        if isinstance(key, str):
            return kwargs.get(key, "<part>" if key.startswith("part") else f"<{key}>")
        return args[key] if len(args[key]) <= _MAX_LITERAL_LENGTH else args[key][:_MAX_LITERAL_LENGTH] + "..."


@dataclass(frozen=True)
class Explainer:
    """Builds the explanations of plans for one statement's literals."""

    placement: Placement
    literals: Sequence[str]
    locate_libraries: Callable[[LibraryTarget], Sequence[int]]

    def explain_route(self, plan: Route, is_write: bool) -> Explanation:
        location, reason, libraries = self._describe_target(plan.target)
        is_scatter = sum(map(len, libraries.values())) > 1
        action = f"run it {location}" + (
            ", all or nothing" if is_write and (is_scatter or plan.target is DatanodeTarget.EVERY) else ""
        )
        return Explanation(
            "scatter" if is_scatter else "route", action, reason, self._render_template(plan.sql), libraries
        )

    def explain_distribute(self, plan: Distribute, library_numbers: Sequence[int] | None) -> Explanation:
        """Explain a distributed INSERT.

        `library_numbers` are the rows' libraries, or None if they depend on ids not yet generated.
        """
        table = plan.table
        if table.rule is None or table.key_column is None:
            return Explanation(
                "distribute", "insert the rows on every datanode", _DATANODE_TARGET_REASONS[DatanodeTarget.EVERY]
            )
        libraries = self._group_by_datanode(table.rule, sorted(set(library_numbers or ())))
        location = self._describe_libraries(table.rule, libraries) if libraries else "each in its own library"
        reason = f"{table.key_column.name} places a row by rule {table.rule}"
        if parent_key := table.parent_foreign_key:
            reason = f"a row lives with the row of {parent_key.parent} that {table.key_column.name} refers to"
        return Explanation(
            "distribute", f"insert the rows {location}{_describe_maintenance([table])}", reason, "", libraries
        )

    def explain_distributed(self, plan: DistributedPlan) -> Explanation:
        strategy = plan.strategy
        inputs = tuple(map(self._explain_gather, strategy.gathers))
        match strategy:
            case Scatter(selection=selection):
                location, reason, libraries = self._describe_target(selection.target)
                action = f"run it {location}, then {self._describe_merge(selection)}"
                return Explanation("scatter", action, reason, self._format_selection(selection), libraries, inputs)
            case Combine():
                action = "one server finishes the query over gathered rows"
                return Explanation(
                    "combine", action, strategy.reason, self._render_template(strategy.sql), inputs=inputs
                )
            case StagedWrite():
                action = "run it on a staging table of the gathered rows, then apply the differences"
                action = action if strategy.sql else "delete the gathered rows"
                action += _describe_maintenance([table for table, _ in strategy.targets])
                return Explanation(
                    "staged", action, strategy.reason, self._render_template(strategy.sql or ""), inputs=inputs
                )
            case StagedInsert():
                action = "a server evaluates the new rows, then each is inserted in its library"
                action += _describe_maintenance([strategy.table])
                return Explanation("staged", action, strategy.reason, inputs=inputs)
            case _:
                assert_never(strategy)

    def _explain_gather(self, gather: Gather) -> Explanation:
        selection = gather.selection
        location, reason, libraries = self._describe_target(selection.target)
        content = "rows" if selection.groups is None else "partial aggregates"
        action = f"<{gather.name}> is {content} of {gather.description}, read {location}"
        for semi_join in gather.semi_joins:
            action += f", only where {self._render_template(semi_join.column)} is in <{semi_join.gather}>"
            if semi_join.domain:
                reason = f"of those, it visits only the libraries that the keys in <{semi_join.gather}> lead to"
        return Explanation("gather", action, reason, self._format_selection(selection), libraries)

    def _describe_merge(self, selection: Selection) -> str:
        description = "merge the sorted rows" if selection.order else "concatenate the rows"
        return description + (f" and keep {self._render_template(selection.limit.count)}" if selection.limit else "")

    def _describe_target(self, target: RouteTarget) -> tuple[str, str, dict[str, list[int]]]:
        if isinstance(target, DatanodeTarget):
            home = f" ({self.placement.home})" if target is DatanodeTarget.HOME else ""
            return f"on {target.value}{home}", _DATANODE_TARGET_REASONS[target], {}
        libraries = self._group_by_datanode(target.rule, self.locate_libraries(target))
        reason = self._describe_constraint(target.constraint) if target.constraint else "no condition names a key"
        return self._describe_libraries(target.rule, libraries), reason, libraries

    def _group_by_datanode(self, rule: str, library_numbers: Sequence[int]) -> dict[str, list[int]]:
        libraries: dict[str, list[int]] = {}
        for number in library_numbers:
            libraries.setdefault(self.placement.libraries[rule][number].datanode, []).append(number)
        return libraries

    def _describe_libraries(self, rule: str, libraries: dict[str, list[int]]) -> str:
        numbers, total = [*group for group in libraries.values()], len(self.placement.libraries[rule])
        if len(numbers) == 1:
            subset = f"library {numbers[0]}"
        else:
            subset = f"all {total} libraries" if len(numbers) == total else f"{len(numbers)} of the {total} libraries"
        return f"in {subset} of {rule}, on {', '.join(sorted(libraries))}"

    def _describe_constraint(self, constraint: Constraint) -> str:
        match constraint:
            case KeyConstraint(slot=None, values=(value,)):
                return f"{self._describe_key(constraint.domain)} is {self._render_template(value)}"
            case KeyConstraint(slot=None):
                return (
                    f"{self._describe_key(constraint.domain)} is in"
                    f" ({self._render_template(', '.join(constraint.values))})"
                )
            case KeyConstraint():
                return (
                    f"{self._describe_key(constraint.domain)} is in {self._render_template(f'{{{constraint.slot}}}')}"
                )
            case RangeConstraint(domain, low, high):
                bounds = [
                    f"{prefix} {self._render_template(bound)}"
                    for prefix, bound in (("from", low), ("up to", high))
                    if bound
                ]
                return f"{self._describe_key(domain)} is {' '.join(bounds)}"
            case AllOf(parts):
                return " and ".join(dict.fromkeys(map(self._describe_constraint, parts)))
            case AnyOf(parts):
                return " or ".join(dict.fromkeys(map(self._describe_constraint, parts)))
            case _:
                assert_never(constraint)

    def _describe_key(self, domain: Domain) -> str:
        if domain.index is None:
            return "the shard key"
        index = self.placement.tables[domain.index]
        return f"{index.owner}.{index.columns[0].name}, which has a global index,"

    def _format_selection(self, selection: Selection) -> str:
        sql = f"{selection.options}{', '.join(output.sql for output in selection.outputs)} {selection.body}"
        if selection.order:
            sql += " ORDER BY " + ", ".join(
                f"{index + 1}{' DESC' * descending}" for index, descending in selection.order
            )
        if limit := selection.limit:
            sql += f" LIMIT {int(self._render_template(limit.offset)) + int(self._render_template(limit.count))}"
        return self._render_template(f"{sql} {selection.lock}")

    def _render_template(self, template: Template) -> str:
        return _PlaceholderFormatter().vformat(template, self.literals, {"db": "<library>", "reduce": ""}).strip()


def _describe_maintenance(tables: Sequence[Table]) -> str:
    constraints = list(_list_router_constraints(tables))
    return f"; the router also keeps {', '.join(constraints)}" if constraints else ""


def _list_router_constraints(tables: Sequence[Table]) -> Iterator[str]:
    for table in tables:
        yield from (f"the global index on {table.name}({', '.join(index.columns)})" for index in table.indexes)
        yield from (
            f"the foreign key {key.name}" for key in table.foreign_keys if not (key.server_enforced or key.implied)
        )
