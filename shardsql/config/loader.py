"""Builds a Schema from the file's sections, and checks that they are consistent with one another."""

import functools
import json
import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from shardsql.config.document import Document, KeyPath, format_redacted, read_text
from shardsql.config.layouts import check_existing_database, check_parents, read_databases, read_layout, read_rule
from shardsql.config.sections import (
    DatanodeSection,
    FileSection,
    MemberSection,
    ProxySection,
    ReadsSection,
    SentinelsSection,
    TimeoutsSection,
    read_section,
)
from shardsql.config.urls import UrlError, parse_url
from shardsql.metadata.schema import (
    Address,
    Datanode,
    Embedded,
    MemberPreference,
    ProxySettings,
    ReadSettings,
    Schema,
    SentinelSettings,
    Timeouts,
)

# These names become parts of database names and XA ids, which hold 64 characters. Underscores only ever stand
# alone and inside a name, so that `__` can separate the parts.
_NAME = re.compile(r"[A-Za-z0-9-]+(?:_[A-Za-z0-9-]+)*")
_MAX_NAME_LENGTHS = {"cluster": 24, "rule": 20, "datanode": 16}

_VARIABLE = re.compile(r"\$\{(\w+)")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])I?)?B?", re.IGNORECASE)

SCHEMA_OVERRIDES_VARIABLE = "SHARDSQL_STAND_INS"
"""The environment variable in which shardsql.testing maps schema files to the files to read instead."""


def load_schema(path: str | os.PathLike[str]) -> Schema:
    """Read and validate a schema file. No server is contacted."""
    real_path = os.path.realpath(path)
    real_path = json.loads(os.environ.get(SCHEMA_OVERRIDES_VARIABLE, "{}")).get(real_path, real_path)
    text = read_text(Path(real_path))
    return _build_schema(Path(real_path), text, tuple(map(os.environ.get, _VARIABLE.findall(text))))


@functools.lru_cache(maxsize=64)
def _build_schema(path: Path, text: str, _values: tuple[str | None, ...]) -> Schema:
    """Parse and validate the schema in `text`.

    Every new connection reads the file, so the result is cached by its text and the values of its variables.
    """
    document = Document(path, text, is_text=_is_text, is_url=_is_url)
    file = read_section(document, (), FileSection)
    _check_name(document, ("name",), "cluster", file.name)
    if not file.datanodes:
        raise document.build_error(("datanodes",), "'datanodes' must list at least one")
    _check_names(document, "datanode", file.datanodes)
    _check_names(document, "rule", file.rules or {})
    datanodes = {name: _parse_datanode(document, file.name, name) for name in file.datanodes}
    rules = {name: read_rule(document, name, datanodes) for name in file.rules or {}}
    tables = {name: read_layout(document, name, rules) for name in file.tables or {}}
    check_parents(document, tables)
    schema = Schema(document.path, file.name, datanodes, rules, tables, consistent_snapshot=file.consistent_snapshot)
    if file.adopt_from:
        check_existing_database(document, ("adopt_from",), file.adopt_from)
    databases = {name: read_databases(document, rule) for name, rule in rules.items()}
    schema = replace(
        schema, databases={name: names for name, names in databases.items() if names}, adopt_from=file.adopt_from
    )
    if file.driver == "mysqlclient":
        schema = replace(schema, driver="mysqlclient")
    elif file.driver != "pymysql":
        raise document.build_error(("driver",), f"'driver' must be pymysql or mysqlclient, not '{file.driver}'")
    if file.timeouts:
        schema = replace(schema, timeouts=_read_timeouts(document))
    if file.gather_limit is not None:
        schema = replace(schema, gather_limit=_parse_size(document, "gather_limit"))
    if file.reads:
        schema = replace(schema, reads=_read_reads(document))
    if file.sentinels:
        schema = replace(schema, sentinels=_read_sentinels(document))
    if file.proxy:
        schema = replace(schema, proxy=_parse_proxy(document))
    return schema


def _is_text(key_path: KeyPath) -> bool:
    """Return whether the scalars at `key_path` stay text even when they look like numbers.

    That is true of names. Only settings and a function's options are typed.
    """
    match key_path:
        case ("rules", _, key, *_):
            return key in ("function", "libraries", "databases")
        case ("tables", _, "split", key, *_):
            return key in ("key", "function", "tables")
        case ("datanodes", _, *_, "weight" | "priority") | ("reads" | "sentinels", *_):
            return False
        case ("proxy", key, *_):
            return key in ("users", "tls_cert", "tls_key")
        case (key, *_):
            return key not in ("timeouts", "consistent_snapshot")
    return True


def _is_url(key_path: KeyPath) -> bool:
    return key_path[:1] == ("datanodes",)


def _check_name(document: Document, key_path: KeyPath, kind: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        allowed = "letters, digits, hyphens, and single underscores between them"
        raise document.build_error(key_path, f"invalid {kind} name {format_redacted(name)}; use {allowed}")
    if len(name) > _MAX_NAME_LENGTHS[kind]:
        raise document.build_error(
            key_path, f"the {kind} name '{name}' is longer than {_MAX_NAME_LENGTHS[kind]} characters"
        )


def _check_names(document: Document, kind: str, names: Collection[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        key_path = (f"{kind}s", name)
        _check_name(document, key_path, kind, name)
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise document.build_error(key_path, f"the {kind}s '{other}' and '{name}' differ only by case; rename one")


def _parse_datanode(document: Document, cluster: str, name: str) -> Datanode:
    key_path: KeyPath = ("datanodes", name)
    url_path, settings = _parse_member(document, key_path, DatanodeSection)
    embedded = Embedded(document.path.parent / ".shardsql" / cluster / name)
    primary = embedded if document[url_path] == "embedded" else _parse_address(document, url_path)
    member_settings, replicas = {primary: settings}, []
    for index in range(len(document[key_path].get("replicas") or ()) if url_path != key_path else 0):
        url_path, settings = _parse_member(document, (*key_path, "replicas", index), MemberSection)
        replica = _parse_address(document, url_path)
        if str(replica) in map(str, member_settings):
            raise document.build_error(url_path, f"datanode '{name}' lists {replica} twice")
        replicas.append(replica)
        member_settings[replica] = settings
    return Datanode(
        name,
        primary,
        tuple(replicas),
        {key: value for key, value in member_settings.items() if value != MemberPreference()},
    )


def _parse_member(
    document: Document, key_path: KeyPath, section: type[MemberSection]
) -> tuple[KeyPath, MemberPreference]:
    """Parse a member given as a URL or as a mapping, and return the key path of its URL and its settings."""
    if not isinstance(document[key_path], dict):
        return key_path, MemberPreference()
    values, default = read_section(document, key_path, section), MemberPreference()
    settings = MemberPreference(
        weight=_coalesce(values.weight, default.weight), priority=_coalesce(values.priority, default.priority)
    )
    return (*key_path, "url"), settings


def _parse_address(document: Document, key_path: KeyPath) -> Address:
    url = document[key_path]
    if url == "embedded":
        raise document.build_error(key_path, f"datanode '{key_path[1]}': a replica cannot be embedded")
    try:
        return parse_url(url if isinstance(url, str) else "", document.path.parent)
    except UrlError as error:
        raise document.build_error(key_path, f"datanode '{key_path[1]}': {error}") from None


def _coalesce[T](value: T | None, default: T) -> T:
    return default if value is None else value


def _read_timeouts(document: Document) -> Timeouts:
    values, default = read_section(document, ("timeouts",), TimeoutsSection), Timeouts()
    return Timeouts(
        connect=_coalesce(values.connect, default.connect),
        hung=_coalesce(values.hung, default.hung),
        statement=_coalesce(values.statement, default.statement),
        deadlock=_coalesce(values.deadlock, default.deadlock),
    )


def _read_reads(document: Document) -> ReadSettings:
    values, default = read_section(document, ("reads",), ReadsSection), ReadSettings()
    return ReadSettings(
        source=values.source or default.source,
        balancer=values.balancer or default.balancer,
        max_lag=_coalesce(values.max_lag, default.max_lag),
        wait=_coalesce(values.wait, default.wait),
    )


def _read_sentinels(document: Document) -> SentinelSettings:
    values, default = read_section(document, ("sentinels",), SentinelsSection), SentinelSettings()
    return SentinelSettings(
        count=_coalesce(values.count, default.count), down_after=_coalesce(values.down_after, default.down_after)
    )


def _parse_proxy(document: Document) -> ProxySettings:
    values, default = read_section(document, ("proxy",), ProxySection), ProxySettings()
    for key, value in (("tls_key", values.tls_key), ("require_tls", values.require_tls)):
        if value and values.tls_cert is None:
            raise document.build_error(("proxy", key), f"'proxy.{key}' needs 'proxy.tls_cert'")
    return ProxySettings(
        users=values.users or {},
        tls_cert=None if values.tls_cert is None else document.path.parent / values.tls_cert,
        tls_key=None if values.tls_key is None else document.path.parent / values.tls_key,
        require_tls=_coalesce(values.require_tls, values.tls_cert is not None),
        max_connections=_coalesce(values.max_connections, default.max_connections),
        max_packet=default.max_packet if values.max_packet is None else _parse_size(document, "proxy", "max_packet"),
        login_timeout=_coalesce(values.login_timeout, default.login_timeout),
        idle_timeout=_coalesce(values.idle_timeout, default.idle_timeout),
        drain_timeout=_coalesce(values.drain_timeout, default.drain_timeout),
    )


def _parse_size(document: Document, *key_path: str) -> int:
    match = _SIZE.fullmatch(str(document[key_path]))
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if size < 1:
        raise document.build_error(key_path, f"'{'.'.join(key_path)}' must be a size above 0, such as 256MB or 2GB")
    return size
