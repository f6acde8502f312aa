"""Planning INSERT, REPLACE, UPDATE and DELETE.

Servers run a write unchanged if each library can apply it independently and the router has no index or foreign key to
maintain. Any other write is staged.
"""

from shardsql.errors import build_unsupported_error
from shardsql.metadata.catalog import Table
from shardsql.metadata.schema import Broadcast, Single
from shardsql.plan.blocks import Source
from shardsql.plan.keys import RESTRICT_ACTIONS, can_server_delete, can_server_update, get_routing_domains
from shardsql.plan.locality import Locality
from shardsql.plan.lowering import Lowering
from shardsql.plan.plans import DatanodeTarget, Distribute, LibraryTarget, Route, SideEffects, StagedInsert, StagedWrite
from shardsql.plan.predicates import union_constraints
from shardsql.plan.scopes import Scopes
from shardsql.plan.sql_rewriter import SqlRewriter
from shardsql.sql import ast as s
from shardsql.sql.templates import Template, quote_identifier


def plan_direct_write(locality: Locality, write: s.Write, effects: SideEffects) -> Route | Distribute | None:
    """Return the plan that runs `write` without staging, or None if it must be staged."""
    scopes = locality.scopes
    targets = _find_targets(scopes, write)
    locations = locality.get_locations(write)
    rewriter = SqlRewriter(scopes, locality.predicates.text)
    sql = rewriter.render_span(0, write.end, [write], build_write_replacements(rewriter, write))
    needs_router = _needs_router_maintenance(scopes, write, targets)
    if not needs_router and locations <= {DatanodeTarget.HOME} and not any(map(_is_broadcast, targets)):
        return Route(DatanodeTarget.HOME, sql, is_write=True)
    if isinstance(write, s.Insert) and write.query is None:
        return _plan_distribute(locality, rewriter, write, effects)
    if needs_router or scopes.has_unresolved_names or not targets:
        return None
    if all(map(_is_broadcast, targets)):
        return (
            None
            if locations or effects or not _is_deterministic(locality, write, targets)
            else _build_broadcast_route(sql)
        )
    if any(map(_is_broadcast, targets)) or len(locations - {DatanodeTarget.HOME}) > 1:
        return None
    if isinstance(write, s.Insert):
        return _plan_colocated_insert(locality, write, sql) if not effects else None
    assert isinstance(write, s.Update)
    if _is_unaliased_part_delete(write, targets[0]) and len(scopes.sources) > 1:
        return None
    block = scopes.blocks[write]
    partition = (
        locality.build_partition(block, targets[0], all_clauses=True) if targets[0] in block.join_group.leaves else None
    )
    if partition and not partition.replicated:
        can_scatter = write.limit is None and not effects and not (write.returning and write.order)
        if partition.split_sources and not set(targets) <= set(partition.split_sources):
            can_scatter = False  # A row that matches in two parts would be changed twice.
        route_target, ends_with_where = locality.build_target(block, partition), _has_trailing_comparison(write)
        return Route(
            route_target,
            sql,
            is_write=True,
            can_scatter=can_scatter,
            can_speculate=not effects,
            ends_with_where=ends_with_where,
        )
    sharded = [source for source in locality.find_tables(write) if source.table and source.table.rule]
    (rule,) = locations - {DatanodeTarget.HOME}
    constraint = union_constraints([locality.predicates.derive_constraint(source) for source in sharded])
    route_target = LibraryTarget(str(rule), constraint, parts=locality.build_part_target(sharded))
    return Route(route_target, sql, is_write=True, needs_home=DatanodeTarget.HOME in locations)


def _has_trailing_comparison(write: s.Update) -> bool:
    """Return whether `write` ends like `WHERE id = 5`, where an appended AND can't be parsed as part of an operand."""
    return any(
        isinstance(last, s.Comparison) and isinstance(last.right, s.Literal) and last.right.end == write.end
        for last in s.split_conjuncts(write.where)[-1:]
    )


def _build_broadcast_route(sql: Template) -> Route:
    return Route(DatanodeTarget.EVERY, sql, is_write=True, needs_gap_locks=True)


def _is_broadcast(source: Source) -> bool:
    return source.table is not None and isinstance(source.table.layout, Broadcast)


def _find_targets(scopes: Scopes, write: s.Write) -> list[Source]:
    sources = scopes.blocks[write].sources
    if isinstance(write, s.Delete) and write.targets:
        target_names = {scopes.context.fold_case(target.name) for target in write.targets}
        return [source for source in sources if scopes.context.fold_case(source.name) in target_names]
    assigned = [scopes.refs.get(assignment.column) for assignment in write.assignments]
    if len(sources) == 1 or None in assigned:
        return [source for source in sources if source.table or source.is_external]
    return [source for source in sources if any(ref and ref.source is source for ref in assigned)]


def _get_assigned_columns(scopes: Scopes, write: s.Write, target: Source) -> list[str]:
    """Return the columns of `target` that `write` can change. `a = a` changes nothing."""
    columns = []
    for assignment in write.assignments:
        ref, value = scopes.refs.get(assignment.column), assignment.value
        if (ref is None or ref.source is target) and (ref is None or scopes.refs.get(value) != ref):
            columns.append(assignment.column.name)
    return columns


def _needs_router_maintenance(scopes: Scopes, write: s.Write, targets: list[Source]) -> bool:
    if any(_needs_router_for_changes(scopes, write, target) for target in targets):
        return True
    return isinstance(write, s.Insert) and any(
        table.indexes or not all(key.server_enforced for key in table.foreign_keys)
        for table in (target.table for target in targets if target.table)
    )


def _needs_router_for_changes(scopes: Scopes, write: s.Write, target: Source) -> bool:
    """Return whether the router must maintain keys when `write` deletes or updates rows of `target`."""
    placement, table = scopes.context.placement, target.table
    if table is None:
        return False
    if isinstance(write, s.Delete) or (isinstance(write, s.Insert) and write.replace):
        return not can_server_delete(placement, table)
    return bool(write.assignments) and not can_server_update(
        placement, table, _get_assigned_columns(scopes, write, target)
    )


def build_write_replacements(rewriter: SqlRewriter, write: s.Write) -> dict[s.Node, Template]:
    """Return the replacements that `write` needs for its extracted VALUES rows or its DELETE targets."""
    if isinstance(write, s.Insert) and _has_extracted_rows(write):
        return {write.body: "VALUES {rows}"}
    replaced: dict[s.Node, Template] = {}
    for target in write.targets if isinstance(write, s.Delete) else ():
        for source in _find_targets(rewriter.scopes, write):
            if source.name == target.name and source.table and isinstance(source.node, s.TableSource):
                # Without an alias, a target is looked for in the default database.
                alias = "" if source.node.alias else f" AS {quote_identifier(source.name)}"
                replaced |= {
                    target: quote_identifier(source.name),
                    source.node.table: rewriter.render_table_name(source) + alias,
                }
    sources = list(rewriter.scopes.sources.values())
    if len(sources) == 1 and _is_unaliased_part_delete(write, sources[0]):
        assert isinstance(write.source, s.TableSource)
        replaced |= {
            write.source.table: rewriter.render_table_name(sources[0]),
            **_unqualify_columns(write, sources[0]),
        }
    return replaced


def _is_unaliased_part_delete(write: s.Write, target: Source) -> bool:
    """Return whether `write` is a single-table DELETE from a split table with no alias.

    A part has its own name, and MariaDB's single-table DELETE accepts no alias to hide it.
    """
    is_single = isinstance(write, s.Delete) and not write.targets and isinstance(write.source, s.TableSource)
    return (
        is_single and target.table is not None and target.table.split is not None and target.name == target.table.name
    )


def _unqualify_columns(write: s.Write, target: Source) -> dict[s.Node, Template]:
    """Return replacements of `t.a` by `a`, for a split table that is the statement's only table."""
    qualified = (node for node in write.walk() if isinstance(node, s.Column | s.Star) and node.table == target.name)
    return {node: quote_identifier(node.name) if isinstance(node, s.Column) else "*" for node in qualified}


def _has_extracted_rows(insert: s.Insert) -> bool:
    return len(insert.rows) == 1 and not insert.rows[0].items


def _is_deterministic(locality: Locality, write: s.Write, targets: list[Source]) -> bool:
    """Return whether each datanode, running `write` independently, must end with the same rows."""
    references = locality.scopes.context.placement.references
    if locality.predicates.is_volatile(write) or (isinstance(write, s.Update) and write.limit):
        return False
    if any(isinstance(node, s.Query | s.TableFunction) for node in write.walk()) or isinstance(write.source, s.Join):
        return False  # Which of several matching rows is used can depend on the server's plan.
    for table in (target.table for target in targets if target.table):
        if any(column.volatile for column in table.columns) or (write.ignore and references[table.name]):
            return False
    return True


def _plan_distribute(
    locality: Locality, rewriter: SqlRewriter, insert: s.Insert, effects: SideEffects
) -> Distribute | None:
    scopes = locality.scopes
    target = scopes.blocks[insert].sources[0]
    table, is_plain = target.table, not (insert.ignore or insert.replace or insert.assignments)
    others = [source for source in locality.find_tables(insert) if source is not target]
    if table is None or others or effects or insert.source.partitioned or scopes.has_unresolved_names:
        return None
    if not is_plain and (insert.returning or _needs_router_for_changes(scopes, insert, target)):
        return None
    if insert.returning and any(isinstance(node, s.Subquery) for node in insert.walk()):
        return None
    if isinstance(table.layout, Broadcast) and not _is_deterministic(locality, insert, [target]):
        return None
    if isinstance(table.layout, Single) and not is_plain:
        return None
    columns = tuple(column.name for column in table.visible_columns) if insert.columns is None else insert.columns
    if any(column.lower() not in table.column_positions for column in columns):
        return None
    rows = (
        None
        if _has_extracted_rows(insert)
        else tuple(tuple(rewriter.render(value) for value in row.items) for row in insert.rows)
    )
    unqualified = _unqualify_columns(insert, target) if table.split else {}
    suffix = rewriter.render_span(insert.body.end, insert.end, [*insert.assignments, *insert.returning], unqualified)
    return Distribute(table, _get_insert_verb(insert), columns, rows, suffix, is_plain)


def _get_insert_verb(insert: s.Insert) -> Template:
    return "REPLACE INTO" if insert.replace else "INSERT IGNORE INTO" if insert.ignore else "INSERT INTO"


def _plan_colocated_insert(locality: Locality, insert: s.Insert, sql: Template) -> Route | None:
    """Plan an INSERT ... SELECT in which every row selected in a library belongs in that library, or return None."""
    scopes = locality.scopes
    table, block = scopes.blocks[insert].sources[0].table, scopes.blocks.get(insert.query) if insert.query else None
    if table is None or table.key_column is None or table.id_column or table.split or block is None or insert.returning:
        return None
    assert isinstance(block.node, s.Select)
    partition = locality.choose_partition(block, all_clauses=True)
    if partition is None or partition.replicated or block.node.limit or locality.get_merge_blocker(block, partition):
        return None
    if any(isinstance(node, s.Subquery) for assignment in insert.assignments for node in assignment.walk()):
        return None
    columns = [column.name for column in table.visible_columns] if insert.columns is None else insert.columns
    key_domain = get_routing_domains(scopes.context.placement, table).get(table.key_column.name.lower())
    for column, selected in zip(columns, block.selected or (), strict=False):
        if (
            column.lower() == table.key_column.name.lower()
            and (ref := selected.ref)
            and ref.column
            and not ref.column.nullable
        ):
            key = locality.get_partition_key(block, partition, ref)
            if key and key.colocates_nulls and key.domain == key_domain and ref.column.type == table.key_column.type:
                return Route(locality.build_target(block, partition), sql, is_write=True, can_scatter=True)
    return None


def plan_staged_write(locality: Locality, write: s.Write) -> StagedWrite | StagedInsert:
    """Plan `write` to run on staging tables."""
    scopes = locality.scopes
    lowering = Lowering(locality, allow_pushdown=False, lock=scopes.context.build_lock_clause(exclusive=False))
    targets = _find_targets(scopes, write)
    reason = _get_staging_reason(scopes, write, targets)
    if isinstance(write, s.Insert):
        return _plan_staged_insert(lowering, write, reason)
    assert isinstance(write, s.Update)
    tables = [target.table for target in targets if target.table]
    if len({table.name for table in tables}) < len(targets):
        raise build_unsupported_error(
            "one statement that writes to a table under two names across libraries", "use a statement for each"
        )
    gathered = [
        (table, lowering.add_table_gather(target, write=write)) for table, target in zip(tables, targets, strict=True)
    ]
    overrides: dict[s.Node, Template] = {}
    for target, (_, gather) in zip(targets, gathered, strict=True):
        aliased = (isinstance(write, s.Delete) and write.targets) or (
            isinstance(target.node, s.TableSource) and target.node.alias
        )
        overrides[target.node] = f"{{{gather}}}" + (f" AS {quote_identifier(target.name)}" if aliased else "")
    overrides |= {
        target: quote_identifier(target.name) for target in (write.targets if isinstance(write, s.Delete) else ())
    }
    sql = lowering.rewriter.render(write, lowering.build_replacements(list(write.iter_children()), overrides=overrides))
    deletes_gathered_rows = (
        isinstance(write, s.Delete) and not (write.limit or write.returning) and lowering.is_fully_filtered(targets[0])
    )
    constants, ordering = (
        _get_constant_assignments(lowering, write, targets[0]),
        _build_row_order_sql(lowering, write, targets[0]),
    )
    gathers = lowering.build_gathers(sql)
    return StagedWrite(
        gathers, tuple(gathered), None if deletes_gathered_rows else sql, write.ignore, reason, constants, ordering
    )


def _build_row_order_sql(lowering: Lowering, write: s.Update, target: Source) -> Template:
    assert target.table is not None
    self_keys = [key for key in target.table.foreign_keys if key.parent == key.table]
    assigned = {column.lower() for column in _get_assigned_columns(lowering.scopes, write, target)}
    restricts = isinstance(write, s.Delete) and any(key.on_delete in RESTRICT_ACTIONS for key in self_keys)
    if not (restricts or any(column.lower() in assigned for key in self_keys for column in key.parent_columns)):
        return ""
    terms = [lowering.rewriter.render(term, lowering.build_replacements([term])) for term in write.order]
    terms += map(quote_identifier, target.table.identity_columns or ["_row"])
    return f"SELECT _row FROM {{target}} AS {quote_identifier(target.name)} ORDER BY {', '.join(terms)}"


def _get_constant_assignments(lowering: Lowering, write: s.Update, target: Source) -> tuple[tuple[str, Template], ...]:
    """Return the (column, literal) pairs of an UPDATE that only assigns literals, as an ORM's updates do."""
    table, assignments = target.table, write.assignments
    if table is None or write.limit or write.ignore or len(lowering.scopes.sources) > 1:
        return ()
    if not lowering.is_fully_filtered(target) or any(column.generated or column.on_update for column in table.columns):
        return ()
    for item in assignments:
        is_null = lowering.rewriter.text.sql[item.value.start : item.value.end].upper() == "NULL"
        if not (is_null or isinstance(item.value, s.Literal)) or item.column.name.lower() not in table.column_positions:
            return ()
    return tuple((item.column.name, lowering.rewriter.render(item.value)) for item in assignments)


def _plan_staged_insert(lowering: Lowering, insert: s.Insert, reason: str) -> StagedInsert:
    scopes, rewriter = lowering.scopes, lowering.rewriter
    target = scopes.blocks[insert].sources[0]
    assert target.table is not None
    update_nodes = [*assignment.walk(False) for assignment in insert.assignments]
    overrides: dict[s.Node, Template] = {}
    references_query = any(node in scopes.refs and scopes.refs[node].source is not target for node in update_nodes)
    if insert.query and references_query:
        # ON DUPLICATE KEY UPDATE names the query's tables, so they must keep their names.
        overrides[insert.query] = rewriter.render(
            insert.query, lowering.build_replacements(list(insert.query.iter_children()))
        )
    nodes = [*insert.rows, *filter(None, [insert.query]), *insert.assignments, *insert.returning]
    replaced = lowering.build_replacements(nodes, overrides=overrides)
    if _has_extracted_rows(insert):
        body = "VALUES {rows}"
    else:
        body = rewriter.render_span(insert.body.start, insert.body.end, nodes, replaced)
    is_set_form = rewriter.text.sql[insert.body.start :][:3].upper() == "SET"
    column_list = (
        "" if is_set_form or insert.columns is None else f"({', '.join(map(quote_identifier, insert.columns))}) "
    )
    on_duplicate = (
        rewriter.render_span(insert.body.end, insert.assignments[-1].end, nodes, replaced) if insert.assignments else ""
    )
    returning = ", ".join(_render_returning_item(rewriter, target.table, item, replaced) for item in insert.returning)
    is_plain = not (insert.ignore or insert.replace or insert.assignments)
    gathers = lowering.build_gathers(body + on_duplicate + returning)
    rows = () if _has_extracted_rows(insert) else insert.rows
    return StagedInsert(
        gathers,
        target.table,
        _get_insert_verb(insert),
        column_list + body,
        on_duplicate,
        returning,
        insert.ignore,
        is_plain,
        reason,
        columns=tuple(column.name for column in target.table.visible_columns)
        if insert.columns is None
        else insert.columns,
        rows=tuple(rewriter.render(row, replaced) for row in rows),
        references_query=references_query,
        needs_intermediate_states=_needs_intermediate_states(
            scopes, insert, target.table, _get_assigned_columns(scopes, insert, target)
        ),
    )


def _needs_intermediate_states(scopes: Scopes, insert: s.Insert, table: Table, assigned: list[str]) -> bool:
    references = scopes.context.placement.references.get(table.name, [])
    if table.triggers or (insert.replace and (table.foreign_keys or references)):
        return True
    keys = [key.columns for key in table.unique_keys] + [key.columns for key in table.foreign_keys]
    key_columns = {column.lower() for key in keys + [key.parent_columns for key in references] for column in key}
    # The empty name is that of an expression in a key.
    derived = ["", *(column.name for column in table.columns if column.generated or column.on_update)]
    return bool(assigned) and any(column.lower() in key_columns for column in (*assigned, *derived))


def _render_returning_item(
    rewriter: SqlRewriter, table: Table, item: s.SelectItem, replaced: dict[s.Node, Template]
) -> Template:
    is_star = isinstance(item.expression, s.Star)
    return (
        ", ".join(quote_identifier(column.name) for column in table.visible_columns)
        if is_star
        else rewriter.render(item, replaced)
    )


def _get_staging_reason(scopes: Scopes, write: s.Write, targets: list[Source]) -> str:
    if _needs_router_maintenance(scopes, write, targets):
        return "it can change a shard key, a global index or a foreign key that the router keeps"
    if any(map(_is_broadcast, targets)):
        return "every copy must get the same rows"
    if isinstance(write, s.Insert):
        return "only a server can tell its rows' keys"
    return "which rows it writes depends on other libraries"
