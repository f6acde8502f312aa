"""Imports ShardingSphere 5's YAML configuration, for the JDBC driver or the proxy."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import yaml

from shardsql.importers import inline_expressions
from shardsql.importers.schema_builder import (
    DatabaseAddress,
    SchemaBuilder,
    SourceLocation,
    build_library_settings,
    build_modulo_settings,
    build_unreachable_node_error,
    read_bytes,
    validate_name,
)
from shardsql.rules import MAX_LIBRARIES

_HEADER_COMMENT = "Imported from ShardingSphere. Set the password variables, then run `shardsql adopt`."
_JAVA_HASH_COMMENT = (
    "This hashes integers as Longs. If the application binds negative keys as Integers, use `hash: java_int`."
)
_GENERATORS = {"SNOWFLAKE": "snowflake", "UUID": "uuid"}
_NON_ROUTING_RULE_TAGS = ("!SINGLE", "!TRANSACTION", "!SQL_PARSER", "!SQL_TRANSLATOR", "!SQL_FEDERATION", "!AUTHORITY")
_RULE_KEYS = """tables autoTables bindingTables broadcastTables defaultDatabaseStrategy defaultTableStrategy
    defaultKeyGenerateStrategy defaultAuditStrategy defaultShardingColumn shardingAlgorithms keyGenerators auditors
    shardingCache"""
_TABLE_KEYS = """logicTable actualDataNodes actualDataSources databaseStrategy tableStrategy shardingStrategy
    keyGenerateStrategy auditStrategy"""
_SSL_MODES = {
    "required": "required",
    "trust": "required",
    "verify_ca": "verify_ca",
    "verify_identity": "verify_identity",
    "verify_full": "verify_identity",
}
"""shardsql's ssl_mode for each sslMode of MySQL's and MariaDB's JDBC drivers."""


class _Node:
    """A YAML node with its location. The document is only composed, so no tag is ever constructed."""

    def __init__(self, node: yaml.Node, path: Path, name: str) -> None:
        self.node, self.name, self.location = node, name, SourceLocation(path, node.start_mark.line + 1)

    @property
    def is_null(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in ("", "~", "null")

    def get_entries(self) -> dict[str, _Node]:
        if self.is_null:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.location.build_error(f"'{self.name}' must be a mapping")
        entries: dict[str, _Node] = {}
        for key, value in self.node.value:
            entry = _Node(value, self.location.path, str(key.value))
            if entry.name in entries:
                raise entry.location.build_error(f"'{entry.name}' is given twice")
            entries[entry.name] = entry
        if merged := entries.pop("<<", None):
            for other in merged.iter_items() if isinstance(merged.node, yaml.SequenceNode) else [merged]:
                entries = other.get_entries() | entries
        return entries

    def get(self, *keys: str) -> _Node | None:
        """Return the value of the first of `keys` that is present and not null, or None."""
        entries = self.get_entries()
        return next((entries[key] for key in keys if key in entries and not entries[key].is_null), None)

    def check_keys(self, keys: str) -> None:
        for key, entry in self.get_entries().items():
            if key not in keys.split():
                raise entry.location.build_unsupported_error(f"the key '{key}' in '{self.name}'")

    def __getitem__(self, key: str) -> _Node:
        if (value := self.get(key)) is None:
            raise self.location.build_error(f"'{self.name}' needs '{key}'")
        return value

    def get_section(self, key: str) -> dict[str, _Node]:
        return value.get_entries() if (value := self.get(key)) else {}

    def iter_items(self) -> Iterator[_Node]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.location.build_error(f"'{self.name}' must be a list")
        return (_Node(item, self.location.path, self.name) for item in self.node.value)

    @property
    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.location.build_error(f"'{self.name}' must be text")
        return str(self.node.value).strip()

    @property
    def numbers(self) -> list[int]:
        parts = self.text.replace(" ", "").split(",")
        if not all(re.fullmatch("-?[0-9]{1,19}", part) for part in parts):
            raise self.location.build_error(f"'{self.name}' must be whole numbers, not {self.text}")
        return list(map(int, parts))


class _Routing(NamedTuple):
    """How a strategy selects among data sources, or among tables."""

    column: str
    settings: dict[str, Any]
    targets: list[str]


def _parse_data_source(source: _Node) -> DatabaseAddress:
    url = source.get("standardJdbcUrl", "url") or source["jdbcUrl"]
    parts = re.fullmatch(r"jdbc:(?:mysql|mariadb)://([\w.-]+)(?::([0-9]{1,5}))?/([^?]+)(?:\?(.*))?", url.text)
    if parts is None:
        raise url.location.build_unsupported_error(
            f"the data source '{source.name}': only jdbc:mysql://host:port/database"
        )
    options = dict(parse_qsl(parts[4] or ""))
    user, password = (
        value.text if (value := source.get(*keys)) else options.get(keys[-1], "")
        for keys in (("username", "user"), ("password",))
    )
    if "${" in user:
        raise source.location.build_error(f"the username of '{source.name}' is a placeholder; write the name out")
    name = validate_name(parts[3], url.location)
    return DatabaseAddress(parts[1], int(parts[2] or 3306), user or "root", password, name, _convert_ssl_mode(options))


def _convert_ssl_mode(options: dict[str, str]) -> str:
    """Return the ssl_mode for the JDBC `options`, or an empty string unless it is stricter than shardsql's default."""
    if "sslMode" in options:
        return _SSL_MODES.get(options["sslMode"].lower().replace("-", "_"), "")
    enabled = {name for name, value in options.items() if value.lower() == "true"}
    if "useSSL" not in enabled:
        return ""
    return "verify_ca" if "verifyServerCertificate" in enabled else "required" if "requireSSL" in enabled else ""


def _convert_auto_algorithm(algorithm: _Node) -> tuple[dict[str, Any], int]:
    """Return the rule settings and the shard count of an `algorithm` that defines its own number of shards."""
    kind, options = algorithm["type"].text.upper(), algorithm.get_section("props")
    if kind in ("MOD", "HASH_MOD"):
        for option in (
            node for name, node in options.items() if name != "sharding-count" and node.text not in ("0", "false")
        ):
            raise option.location.build_unsupported_error(f"the option {option.name} of {kind}")
        count_node = algorithm["props"]["sharding-count"]
        if not 0 < (count := count_node.numbers[0]) <= MAX_LIBRARIES:
            raise count_node.location.build_error(f"'sharding-count' must be from 1 to {MAX_LIBRARIES}")
        return inline_expressions.JAVA_HASH if kind == "HASH_MOD" else build_modulo_settings(count), count
    if kind == "BOUNDARY_RANGE":
        bounds = sorted(algorithm["props"]["sharding-ranges"].numbers)
    elif kind == "VOLUME_RANGE":
        low, high, step = (
            algorithm["props"][name].numbers[0] for name in ("range-lower", "range-upper", "sharding-volume")
        )
        if not 0 < step <= high - low <= step * MAX_LIBRARIES:
            raise algorithm.location.build_error(f"the ranges of '{algorithm.name}' are empty or too many")
        bounds = [*range(low, high, step), high]
    else:
        raise algorithm.location.build_unsupported_error(f"the algorithm type {kind}")
    return {"function": "range", "bounds": bounds}, len(bounds) + 1


class _Importer:
    def __init__(self, root: _Node, name: str | None) -> None:
        self.sources = {name: _parse_data_source(source) for name, source in root["dataSources"].get_entries().items()}
        if not self.sources:
            raise root.location.build_error("'dataSources' is empty")
        self.home, name_node = self._find_home_source(root), root.get("databaseName", "schemaName")
        self.builder = SchemaBuilder(
            name or (name_node.text if name_node else "logic_db"), _HEADER_COMMENT, self.sources[self.home].name
        )
        self.builder.ensure_valid_name(self.sources.values())
        for source in (self.home, *self.sources):
            self.builder.add_datanode(self.sources[source], root["dataSources"][source].location)

    def _find_home_source(self, root: _Node) -> str:
        """Return the data source of the unsharded tables, which a cluster keeps on one datanode."""
        home = None
        for rule in (rule for rule in root["rules"].iter_items() if rule.node.tag == "!SINGLE"):
            listed, default = rule.get("tables"), rule.get("defaultDataSource")
            for item in filter(None, [*(listed.iter_items() if listed else ()), default]):
                for source in (part.partition(".")[0].strip() for part in item.text.split(",")):
                    if source != "*" and source not in self.sources:
                        raise item.location.build_error(f"the data source '{source}' is not defined")
                    if source != "*" and source != (home := home or source):
                        raise item.location.build_unsupported_error(f"unsharded tables in both {home} and {source}")
        return home or next(iter(self.sources))

    def import_rule(self, rule: _Node) -> None:
        tag = rule.node.tag
        if tag == "!SHARDING":
            rule.check_keys(_RULE_KEYS)
            for table in rule.get_section("tables").values():
                self._import_table(rule, table)
            for table in rule.get_section("autoTables").values():
                self._import_auto_table(rule, table)
        for listed in filter(None, [rule.get({"!BROADCAST": "tables", "!SHARDING": "broadcastTables"}.get(tag, ""))]):
            self.builder.tables |= {
                validate_name(item.text, item.location): "broadcast" for item in listed.iter_items()
            }
        if tag not in ("!SHARDING", "!BROADCAST", *_NON_ROUTING_RULE_TAGS):
            raise rule.location.build_unsupported_error(
                f"the rule {tag}" if tag.startswith("!") else "a rule without a tag such as !SHARDING"
            )

    def _resolve_strategy(self, rule: _Node, strategy: _Node | None) -> tuple[str, _Node] | None:
        """Return the sharding column and the algorithm of `strategy`, or None if it does not shard."""
        kinds = strategy.get_entries() if strategy else {}
        if strategy is None or set(kinds) <= {"none"}:
            return None
        if "standard" not in kinds:
            raise strategy.location.build_unsupported_error(f"the {next(iter(kinds))} strategy")
        standard = kinds["standard"]
        column = standard.get("shardingColumn") or rule.get("defaultShardingColumn") or standard["shardingColumn"]
        name = standard["shardingAlgorithmName"]
        if (algorithm := rule.get_section("shardingAlgorithms").get(name.text)) is None:
            raise name.location.build_error(f"there is no sharding algorithm named '{name.text}'")
        return validate_name(column.text, column.location), algorithm

    def _build_routing(self, rule: _Node, table: _Node, kind: str, targets: list[str]) -> _Routing | None:
        strategy = self._resolve_strategy(
            rule, table.get(f"{kind}Strategy") or rule.get(f"default{kind.title()}Strategy")
        )
        if strategy is None or len(targets) == 1:
            if len(targets) > 1:
                raise table.location.build_unsupported_error(
                    f"'{table.name}' in several {kind}s with no {kind}Strategy"
                )
            return None
        column, algorithm = strategy
        if algorithm["type"].text.upper() == "INLINE":
            expression = algorithm["props"]["algorithm-expression"]
            settings, chosen = inline_expressions.convert_algorithm(expression.text, column, expression.location)
        else:
            settings, count = _convert_auto_algorithm(algorithm)
            stem = targets[0].rstrip("0123456789")
            digits = max(1, min(map(len, targets)) - len(stem))
            chosen = [f"{stem}{number:0{digits}}" for number in range(min(count, MAX_LIBRARIES))]
        if missing := [name for name in chosen if name not in targets]:
            raise algorithm.location.build_error(
                f"'{algorithm.name}' sends rows of '{table.name}' to {missing[0]}, not one of its data nodes"
            )
        if unused := [name for name in targets if name not in chosen]:
            raise build_unreachable_node_error(table.location, table.name, unused[0])
        return _Routing(column, settings, chosen)

    def _import_table(self, rule: _Node, table: _Node) -> None:
        table.check_keys(_TABLE_KEYS)
        listed = table.get("actualDataNodes")
        nodes = (
            inline_expressions.expand_expression(listed.text, listed.location)
            if listed
            else [f"{source}.{table.name}" for source in self.sources]
        )
        tables_by_source: dict[str, list[str]] = {}
        for source, _, name in (node.partition(".") for node in nodes):
            tables_by_source.setdefault(source, []).append(validate_name(name, table.location))
        if len({tuple(sorted(names)) for names in tables_by_source.values()}) != 1:
            raise table.location.build_unsupported_error(
                f"'{table.name}' having different tables in different data sources"
            )
        names = next(iter(tables_by_source.values()))
        database_routing, table_routing = (
            self._build_routing(rule, table, "database", list(tables_by_source)),
            self._build_routing(rule, table, "table", names),
        )
        if (chosen := database_routing or table_routing) is None:
            if nodes != [home := f"{self.home}.{table.name}"]:
                raise table.location.build_unsupported_error(
                    f"the unsharded table '{table.name}' being {nodes[0]}, not {home}"
                )
            self.builder.tables[validate_name(table.name, table.location)] = "single"
            return
        database_routing = database_routing or _Routing(
            chosen.column, {"function": "routing_table"}, list(tables_by_source)
        )
        table_routing = table_routing or (
            _Routing(chosen.column, {"function": "routing_table"}, names) if names != [table.name] else None
        )
        entry = self._add_table_entry(rule, table, database_routing)
        if table_routing:
            has_default_names = table_routing.targets == [
                f"{table.name}_{number}" for number in range(len(table_routing.targets))
            ]
            entry["split"] = {
                "key": table_routing.column,
                **table_routing.settings,
                "tables": len(table_routing.targets) if has_default_names else table_routing.targets,
            }

    def _import_auto_table(self, rule: _Node, table: _Node) -> None:
        table.check_keys(_TABLE_KEYS)
        listed = table.get("actualDataSources")
        sources = inline_expressions.expand_expression(listed.text, listed.location) if listed else list(self.sources)
        if (strategy := self._resolve_strategy(rule, table["shardingStrategy"])) is None:
            raise table.location.build_error(f"'{table.name}' needs a standard shardingStrategy")
        settings, count = _convert_auto_algorithm(strategy[1])
        buckets = {"buckets": count} if count > len(sources) else {}
        self._add_table_entry(rule, table, _Routing(strategy[0], settings | buckets, sources[:count]))["split"] = (
            "buckets"
        )

    def _add_table_entry(self, rule: _Node, table: _Node, database_routing: _Routing) -> dict[str, Any]:
        if unknown := [name for name in database_routing.targets if name not in self.sources]:
            raise table.location.build_error(
                f"'{table.name}' uses the data source '{unknown[0]}', which is not defined"
            )
        databases = [self.sources[name] for name in database_routing.targets]
        library_settings = build_library_settings(
            [self.builder.add_datanode(database, table.location) for database in databases],
            [database.name for database in databases],
        )
        name = self.builder.add_rule(f"by_{database_routing.column}", database_routing.settings | library_settings)
        if "hash" in database_routing.settings:
            self.builder.comments["rules", name] = _JAVA_HASH_COMMENT
        entry: dict[str, Any] = {
            "rule": name,
            "key": database_routing.column,
            **self._convert_key_generator(rule, table),
        }
        self.builder.tables[validate_name(table.name, table.location)] = entry
        return entry

    def _convert_key_generator(self, rule: _Node, table: _Node) -> dict[str, str]:
        strategy = table.get("keyGenerateStrategy") or rule.get("defaultKeyGenerateStrategy")
        if strategy is None:
            return {}
        name, column = strategy["keyGeneratorName"], strategy["column"]
        if (generator := rule.get_section("keyGenerators").get(name.text)) is None:
            raise name.location.build_error(f"there is no key generator named '{name.text}'")
        if (kind := generator["type"].text.upper()) not in _GENERATORS:
            raise generator.location.build_unsupported_error(f"the key generator type {kind}")
        return {"ids": _GENERATORS[kind], "id_column": validate_name(column.text, column.location)}


def import_shardingsphere(path: Path, name: str | None = None) -> str:
    """Return the schema.yaml text for the ShardingSphere configuration at `path`.

    Binding tables need no handling: tables that are distributed identically share a rule.
    """
    try:
        document = yaml.compose(read_bytes(path), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        problem = re.sub(r"(undefined \w+) .*", r"\1", error.problem or "")  # A password may begin with * or !.
        raise SourceLocation(path, error.problem_mark.line + 1 if error.problem_mark else 1).build_error(
            f"not YAML: {problem}"
        ) from None
    except yaml.YAMLError, RecursionError:
        raise SourceLocation(path, 1).build_error("not YAML in UTF-8") from None
    if document is None:
        raise SourceLocation(path, 1).build_error("the file is empty")
    root = _Node(document, path, path.name)
    importer = _Importer(root, name)
    for rule in root["rules"].iter_items():
        importer.import_rule(rule)
    return importer.builder.render_yaml()
