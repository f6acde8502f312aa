"""Publishing the layouts of new tables from schema.yaml, with any rules that the cluster does not have yet."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from shardsql.cluster.bootstrap import build_create_database, check_lowercase_names
from shardsql.cluster.cluster import Cluster
from shardsql.ddl.table_derivation import resolve_rule_name
from shardsql.errors import ClusterError
from shardsql.metadata.placement import get_initial_databases
from shardsql.metadata.schema import Layout, Single


def get_layout(cluster: Cluster, name: str, layouts: Mapping[str, Layout]) -> Layout:
    return layouts.get(name.lower() if cluster.server_properties.folds_table_names else name, Single())


def publish_new_layouts(cluster: Cluster, names: Iterable[str]) -> None:
    """Publish the schema file's layouts for tables that don't exist yet, and the rules that the tables `names` need."""
    cluster.state.reload_schema()
    schema, old = cluster.schema, cluster.placement
    check_lowercase_names(schema, cluster.server_properties)
    layouts = {**old.layouts, **{name: layout for name, layout in schema.tables.items() if name not in old.tables}}
    required_rules = {
        resolve_rule_name(get_layout(cluster, name, layouts), layouts) for name in names if name not in old.tables
    }
    rules = {name: schema.rules[name] for name in required_rules if name and name not in old.rules}
    for rule in rules.values():
        if unknown_datanodes := set(rule.libraries) - set(old.datanodes):
            raise ClusterError(
                f"rule '{rule.name}' uses datanode {min(unknown_datanodes)}, which is not in the cluster;"
                f" run `shardsql apply`"
            )
    known_rules = {None, *old.rules, *rules}
    databases = {name: get_initial_databases(schema, name) for name in rules}
    new = replace(
        old,
        layouts={name: layout for name, layout in layouts.items() if resolve_rule_name(layout, layouts) in known_rules},
        rules={**old.rules, **rules},
        databases={**old.databases, **databases},
    )
    for library in (library for name in rules for library in new.libraries[name]):
        cluster.pool.execute(library.datanode, build_create_database(new, library.database))
    if new != old:
        cluster.publish_placement(old, new)
