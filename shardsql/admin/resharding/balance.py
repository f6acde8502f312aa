"""Chooses which libraries to move when a datanode is added or removed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from shardsql.admin.inspection.table_sizes import Sizes
from shardsql.metadata.placement import Placement
from shardsql.metadata.schema import Schema


def compute_library_weights(schema: Schema, placement: Placement, sizes: Sizes) -> dict[str, list[float]]:
    """Return the weight of each library, by rule: its bytes plus one, so that empty libraries are balanced too.

    The libraries of a rule that will be rebuilt count as empty.
    """
    library_bytes: Counter[object] = Counter()
    for (_, library), size in sizes.items():
        library_bytes[library] += round(size.bytes)
    weights = {}
    for name, rule in schema.rules.items():
        current = placement.libraries.get(name, ())
        has_sizes = len(current) == len(rule.libraries)
        weights[name] = [
            1.0 + (library_bytes[current[number]] if has_sizes else 0) for number in range(len(rule.libraries))
        ]
    return weights


def rebalance_for_addition(libraries: Sequence[str], weights: Sequence[float], new_datanode: str) -> tuple[str, ...]:
    """Return the datanode of each library after `new_datanode` is added.

    It takes libraries from the most loaded datanode for as long as that improves the balance.
    """
    assignment = list(libraries)
    loads = _compute_loads(assignment, weights, {*assignment, new_datanode})
    mean_load = sum(weights) / len(loads)
    while True:
        for donor in sorted(loads, key=lambda name: (-loads[name], name)):
            gap = loads[donor] - loads[new_datanode]
            candidates = [number for number, name in enumerate(assignment) if name == donor and weights[number] < gap]
            if candidates:
                break
        else:
            return tuple(assignment)
        # The weight closest to the ideal needs fewest moves. Ties go to the last, to keep ranges contiguous.
        ideal_weight = min(loads[donor] - mean_load, mean_load - loads[new_datanode])
        chosen = min(candidates, key=lambda number: (abs(weights[number] - ideal_weight), -number))
        assignment[chosen] = new_datanode
        loads[donor] -= weights[chosen]
        loads[new_datanode] += weights[chosen]


def rebalance_for_removal(
    libraries: Sequence[str], weights: Sequence[float], removed_datanode: str, others: Iterable[str]
) -> tuple[str, ...]:
    """Return the datanode of each library after `removed_datanode` is removed.

    Only its libraries move: the largest first, each to the least loaded datanode. A rule that uses a subset of the
    datanodes stays within it, unless `removed_datanode` was its only one.
    """
    assignment = list(libraries)
    loads = _compute_loads(assignment, weights, set(assignment) - {removed_datanode} or others)
    for number in sorted(range(len(assignment)), key=lambda number: -weights[number]):
        if assignment[number] == removed_datanode:
            assignment[number] = min(loads, key=lambda name: (loads[name], name))
            loads[assignment[number]] += weights[number]
    return tuple(assignment)


def _compute_loads(libraries: Sequence[str], weights: Sequence[float], datanodes: Iterable[str]) -> dict[str, float]:
    pairs = list(zip(libraries, weights, strict=True))
    return {name: sum(weight for owner, weight in pairs if owner == name) for name in datanodes}
