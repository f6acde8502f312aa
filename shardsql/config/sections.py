"""The keys and value types of each section of schema.yaml."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardsql.config.document import Document, KeyPath, find_closest_name, format_redacted
from shardsql.errors import SchemaError
from shardsql.metadata.schema import Balancer, ReadFrom

_Seconds = Annotated[float, Field(gt=0)]
_Text = Annotated[str, Field(min_length=1)]

_EXPECTED_BY_ERROR_TYPE = {
    "bool_type": "true or false",
    "dict_type": "a mapping of `name: value` lines",
    "float_type": "a number of seconds",
    "greater_than": "above 0",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_type": "a mapping of `key: value` lines",
    "string_too_short": "filled in",
    "string_type": "text",
}


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True, hide_input_in_errors=True)


class FileSection(Section):
    name: str
    datanodes: dict[str, Any]
    rules: dict[str, Any] | None = None
    tables: dict[str, Any] | None = None
    timeouts: dict[Any, Any] | None = None
    adopt_from: _Text | None = None
    driver: str = "pymysql"
    consistent_snapshot: bool = False
    gather_limit: Any = None
    proxy: dict[Any, Any] | None = None
    reads: dict[Any, Any] | None = None
    sentinels: dict[Any, Any] | None = None


class MemberSection(Section):
    url: str
    weight: Annotated[int, Field(ge=0, le=1000)] | None = None
    priority: Annotated[int, Field(ge=0)] | None = None


class DatanodeSection(MemberSection):
    replicas: list[Any] | None = None


class ReadsSection(Section):
    source: ReadFrom | None = None
    balancer: Balancer | None = None
    max_lag: _Seconds | None = None
    wait: Annotated[float, Field(ge=0)] | None = None


class SentinelsSection(Section):
    count: Annotated[int, Field(gt=0, le=99)] | None = None
    down_after: _Seconds | None = None


class RuleSection(Section):
    """An entry of `rules`. Any undeclared key is an option of the function."""

    model_config = ConfigDict(extra="allow")

    function: str
    libraries: Any
    exact_text: bool = False
    buckets: int | None = None
    databases: Any = None


class SplitSection(Section):
    """The `split` of a table. Any undeclared key is an option of the function."""

    model_config = ConfigDict(extra="allow")

    key: _Text
    function: str
    tables: Any
    exact_text: bool = False


class TableSection(Section):
    rule: str | None = None
    parent: str | None = None
    key: _Text
    ids: str = "segment"
    id_column: _Text | None = None
    split: Any = None


class TimeoutsSection(Section):
    connect: _Seconds | None = None
    hung: _Seconds | None = None
    statement: _Seconds | None = None
    deadlock: _Seconds | None = None


class ProxySection(Section):
    users: dict[str, str] | None = None
    tls_cert: _Text | None = None
    tls_key: _Text | None = None
    require_tls: bool | None = None
    max_connections: Annotated[int, Field(gt=0)] | None = None
    max_packet: Any = None
    login_timeout: _Seconds | None = None
    idle_timeout: _Seconds | None = None
    drain_timeout: _Seconds | None = None


def read_section[S: Section](document: Document, key_path: KeyPath, section: type[S]) -> S:
    """Validate the value at `key_path` against the model `section`, and raise SchemaError if it is invalid."""
    try:
        return section.model_validate(document[key_path])
    except ValidationError as error:
        errors = [(detail["type"], detail["loc"], detail["msg"]) for detail in error.errors()]
    # A misspelt key is also a missing one; the misspelling is the better message.
    error_type, location, message = min(errors, key=lambda detail: detail[0] == "missing")
    raise _build_validation_error(document, key_path, list(section.model_fields), error_type, location, message)


def _build_validation_error(
    document: Document, key_path: KeyPath, keys: list[str], error_type: str, location: KeyPath, message: str
) -> SchemaError:
    if error_type in ("extra_forbidden", "invalid_key"):
        return document.build_unknown_error((*key_path, *location), "key", location[0], keys)
    if error_type == "missing":
        unknown_keys = [key for key in document[key_path] if key not in keys]
        if misspelt := find_closest_name(location[0], unknown_keys):
            return document.build_unknown_error((*key_path, misspelt), "key", misspelt, keys)
        return document.build_error(key_path, f"{_format_key_path(key_path)} needs the key '{location[0]}'")
    key_path = (*key_path, *location)
    problem = (
        f"must be {_EXPECTED_BY_ERROR_TYPE[error_type]}"
        if error_type in _EXPECTED_BY_ERROR_TYPE
        else f"is invalid: {message}"
    )
    return document.build_error(key_path, f"{_format_key_path(key_path)} {problem}")


def _format_key_path(key_path: KeyPath) -> str:
    return format_redacted(".".join(map(str, key_path))) if key_path else "the file"
