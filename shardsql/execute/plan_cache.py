"""The plan cache, keyed by statement fingerprint and shared by a cluster's connections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from shardsql.bounded_cache import BoundedCache
from shardsql.cluster.key_normalizer import KeyNormalizer
from shardsql.execute.context import SelectionTypes
from shardsql.execute.fast_path import FastPath, FastPathBuilder
from shardsql.metadata.placement import Placement
from shardsql.plan.plans import DistributedPlan, Plan
from shardsql.sql.lexer import Lexer
from shardsql.transport.result import ResultMetadata

GUARD_SKIP_SECONDS = 1.0
"""How long a non-locking routed read skips its guards after checking them. DDL that could misroute it waits as long."""
_MAX_METADATA_ENTRIES = 16
_MAX_CACHE_BYTES = 48 * 2**20
_BYTES_PER_CHARACTER, _BYTES_PER_PLAN = 24, 2000

Fingerprint = tuple[tuple[str, ...], Lexer]


@dataclass(slots=True, eq=False)
class CachedPlan:
    """A plan, with the data that its executions have cached."""

    placement: Placement
    plan: Plan
    fast_path: FastPath | None
    skip_guards_until: float = 0
    distributed_plans: dict[bool, tuple[DistributedPlan, float]] = field(default_factory=dict)
    """The distributed plan for each value of `allow_pushdown`, with the expiry time of its table size estimates."""
    metadata_by_settings: BoundedCache[object, ResultMetadata | None] = field(
        default_factory=lambda: BoundedCache(_MAX_METADATA_ENTRIES)
    )
    """The result metadata that a single server returns, for each set of variables that the plan was validated under."""
    selection_types: SelectionTypes = field(default_factory=dict)


@dataclass(slots=True)
class _PlanVariants:
    """The plans of one fingerprint, by the values of the literals that they depend on."""

    get_key: Callable[[Sequence[str]], object]
    plans: dict[object, CachedPlan] = field(default_factory=dict)
    size_bytes: int = 0


class PlanCache:
    """A size-limited cache of plans."""

    def __init__(self) -> None:
        self._entries = BoundedCache[Fingerprint, _PlanVariants](_MAX_CACHE_BYTES)
        self._fast_path_builder: FastPathBuilder | None = None

    def get(self, fingerprint: Fingerprint, literals: Sequence[str], placement: Placement) -> CachedPlan | None:
        entry = self._entries.get(fingerprint)
        cached_plan = entry.plans.get(entry.get_key(literals)) if entry else None
        return cached_plan if cached_plan and cached_plan.placement is placement else None

    def put(
        self,
        fingerprint: Fingerprint,
        literals: Sequence[str],
        placement: Placement,
        plan: Plan,
        normalizer: KeyNormalizer,
    ) -> CachedPlan:
        builder = self._fast_path_builder
        if builder is None or builder.placement is not placement:
            builder = self._fast_path_builder = FastPathBuilder(placement, normalizer)
        cached_plan = CachedPlan(placement, plan, builder.build_fast_path(plan, fingerprint[1]))
        if plan.reusable:
            size = sum(map(len, fingerprint[0])) + sum(len(literals[slot]) for slot in plan.pinned_literals)
            entry = self._entries.get(fingerprint)
            # BoundedCache never evicts the entry being stored, so one fingerprint's variants need their own limit.
            if entry is None or entry.size_bytes > _MAX_CACHE_BYTES // 2:
                entry = _PlanVariants(itemgetter(*plan.pinned_literals) if plan.pinned_literals else len)
            entry.plans[entry.get_key(literals)] = cached_plan
            entry.size_bytes += _BYTES_PER_PLAN + _BYTES_PER_CHARACTER * size
            self._entries.put(fingerprint, entry, entry.size_bytes)
        return cached_plan
