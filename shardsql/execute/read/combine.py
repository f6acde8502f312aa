"""Finishing a statement on one server, over gathered rows.

Small inputs are embedded in the statement. Larger ones are loaded into temporary tables.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from shardsql.execute import session_effects
from shardsql.execute.context import ExecutionContext
from shardsql.execute.read.gather import gather_inputs
from shardsql.execute.read.temporary_tables import open_temporary_table_session
from shardsql.plan.plans import Combine
from shardsql.sql.templates import find_fields
from shardsql.transport.result import Result, Row

_MAX_INLINE_BYTES = 2**20
_MAX_INLINE_JOIN_ROWS = 300
"""The largest inline input to a join. A server assumes that JSON_TABLE has few rows, so larger inputs get indexes."""


def execute_combine(context: ExecutionContext, plan: Combine, stream: bool) -> Result:
    """Gather the inputs of `plan`, and execute its final statement over them on one server."""
    inputs = gather_inputs(context, plan.gathers)
    buffers = [inputs[name] for name in find_fields(plan.sql) if name in inputs]
    row_counts = sorted(buffer.row_count for buffer in buffers)
    is_small = sum(buffer.byte_count for buffer in buffers) < min(
        _MAX_INLINE_BYTES, context.cluster.server_properties.max_packet // 8
    ) and (len(buffers) < 2 or row_counts[-2] <= 1 or row_counts[-1] <= _MAX_INLINE_JOIN_ROWS)
    overrides = context.relax_date_checks(context.variables.get_relaxed_group_settings())
    if is_small and all(buffer.can_inline(context) for buffer in buffers):
        sql = context.render_sql(
            plan.sql, **{buffer.gather.name: buffer.build_inline_query(context) for buffer in buffers}
        )
        return session_effects.execute_with_effects(
            context, context.transaction.choose_datanode(), sql, stream=stream, overrides=overrides
        )
    with ExitStack() as stack:
        temp_session = stack.enter_context(open_temporary_table_session(context))
        result = temp_session.execute(
            temp_session.render_sql(plan.sql, inputs), overrides, stream=stream and not context.effects
        )
        if result.stream:
            result.stream = _close_after_stream(result.stream, stack.pop_all())
        return result


def _close_after_stream(blocks: Iterator[list[Row]], stack: ExitStack) -> Iterator[list[Row]]:
    with stack:
        yield from blocks
