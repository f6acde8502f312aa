"""Estimates of the number of rows transferred. They choose between equally correct plans, and order the gathers.

customers WHERE city = 'Oslo' (few) -> orders WHERE customer_id IN (their ids) -> items WHERE order_id IN (...)
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardsql.plan.blocks import ColumnRef, Source
from shardsql.plan.predicates import PredicatePropagation
from shardsql.sql import ast as s

_DEFAULT_ROW_COUNT = 1000
_EQUALITY_SELECTIVITY, _DEFAULT_SELECTIVITY, _UNIQUE_LOOKUP_ROWS = 0.1, 0.4, 5
_MAX_SEMI_JOIN_SELECTIVITY = 0.9
"""A gather supplies semi-join keys only if it is expected to keep less than this fraction of its table."""
_GATHER_COST_FACTOR = 4
"""The cost of gathering and loading one row, relative to one library reading one replicated row."""


@dataclass(frozen=True, eq=False)
class GatherCandidate:
    """A gather whose position in the fetch order, and so whose semi-join filters, are not yet decided."""

    name: str
    tables: list[Source]
    filterable_tables: list[Source]
    """The tables whose columns can take semi-join filters."""
    refs: dict[ColumnRef, int]
    """The output position of each column for which the gather holds every relevant value."""
    dependencies: tuple[str, ...] = ()
    is_aggregated: bool = False
    has_limit: bool = False


class SemiJoinCandidate(NamedTuple):
    """A possible semi-join: fetch only rows whose `ref` equals the column at `position` of the earlier `gather`."""

    ref: ColumnRef
    gather: str
    position: int
    selectivity: float


class GatherStep(NamedTuple):
    """One gather in the fetch order, with its estimates and semi-joins."""

    candidate: GatherCandidate
    row_count: float
    selectivity: float
    """The estimated row count as a fraction of the gather's largest table."""
    semi_joins: tuple[SemiJoinCandidate, ...]


class CostModel:
    """Row count estimates for the tables of one statement."""

    def __init__(self, predicates: PredicatePropagation) -> None:
        self.predicates, self.scopes = predicates, predicates.scopes
        self._row_estimates: dict[Source, float] = {}

    def estimate_rows(self, source: Source) -> float:
        """Estimate how many rows of `source` pass its own filters."""
        if source not in self._row_estimates:
            self._row_estimates[source] = self._estimate_filtered_rows(source)
        return self._row_estimates[source]

    def get_table_rows(self, source: Source) -> float:
        """Return the approximate total row count of `source`."""
        return max(self.scopes.context.get_row_count(source.table), 1) if source.table else _DEFAULT_ROW_COUNT

    def _estimate_filtered_rows(self, source: Source) -> float:
        row_count = self.get_table_rows(source)
        keys = source.table.unique_keys if source.table else ()
        unique_columns = {key.columns[0].lower() for key in keys if len(key.columns) == 1}
        for condition in self.predicates.get_filters(source):
            names = [self.scopes.refs[node].name for node in condition.walk() if node in self.scopes.refs]
            if not names:
                continue
            if not (isinstance(condition, s.In) or (isinstance(condition, s.Comparison) and condition.operator == "=")):
                row_count *= _DEFAULT_SELECTIVITY
            elif names[0] in unique_columns:
                row_count = min(row_count / 2, _UNIQUE_LOOKUP_ROWS)
            else:
                row_count *= _EQUALITY_SELECTIVITY
        return row_count

    def should_replicate(self, replicated: list[Source], local: list[Source]) -> bool:
        """Return whether sending `replicated` to the libraries of `local` is cheaper than gathering both."""
        row_count = self._estimate_gathered_rows(replicated)
        if sum(map(self.estimate_rows, local)) < row_count:
            return False
        return row_count * max(
            map(self._count_readers, local), default=1
        ) <= _GATHER_COST_FACTOR * self._estimate_gathered_rows(replicated + local)

    def _count_readers(self, source: Source) -> int:
        """Return the largest number of libraries on one datanode that would each read all the replicated rows."""
        rule = source.table.rule if source.table else None
        if rule is None or self.predicates.derive_constraint(source):
            return 1
        return max(Counter(library.datanode for library in self.scopes.context.placement.libraries[rule]).values())

    def _estimate_gathered_rows(self, tables: list[Source]) -> float:
        candidates = [
            GatherCandidate("", [t], [t], {ref: 0 for ref in self.scopes.used_refs if ref.source is t}) for t in tables
        ]
        return sum(step.row_count for step in self.order_gathers(candidates))

    def order_gathers(self, candidates: Sequence[GatherCandidate]) -> list[GatherStep]:
        """Order `candidates` greedily: the one that would fetch the fewest rows comes next."""
        steps: list[GatherStep] = []
        pending = list(candidates)
        while pending:
            scheduled = {step.candidate.name for step in steps}
            options = [
                self._estimate_step(candidate, steps)
                for candidate in pending
                if scheduled.issuperset(candidate.dependencies)
            ]
            steps.append(min(options, key=lambda step: step.row_count))
            pending.remove(steps[-1].candidate)
        return steps

    def _estimate_step(self, candidate: GatherCandidate, earlier_steps: list[GatherStep]) -> GatherStep:
        semi_joins = tuple(self._find_semi_joins(candidate, earlier_steps)) if earlier_steps else ()
        row_count = max(map(self.estimate_rows, candidate.tables)) * min(
            (semi_join.selectivity for semi_join in semi_joins), default=1
        )
        if candidate.has_limit:
            row_count = min(row_count, 1)
        if candidate.has_limit or candidate.is_aggregated:
            row_count /= 2
        return GatherStep(candidate, row_count, row_count / max(map(self.get_table_rows, candidate.tables)), semi_joins)

    def _find_semi_joins(
        self, candidate: GatherCandidate, earlier_steps: list[GatherStep]
    ) -> Iterator[SemiJoinCandidate]:
        for source in candidate.filterable_tables:
            for column in source.table.column_positions if source.table else ():
                ref = ColumnRef(source, column)
                semi_joins = [
                    SemiJoinCandidate(ref, step.candidate.name, step.candidate.refs[other], step.selectivity)
                    for other in self.predicates.find_supersets(ref)[1:]
                    for step in earlier_steps
                    if other in step.candidate.refs and step.selectivity < _MAX_SEMI_JOIN_SELECTIVITY
                ]
                if semi_joins:
                    yield min(semi_joins, key=lambda semi_join: semi_join.selectivity)
