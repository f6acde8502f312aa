"""Every release must fully load what earlier ones stored. Never regenerate these files; add one for a new format."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest

from shardsql.errors import ClusterError
from shardsql.metadata import serialization
from shardsql.metadata.placement import Library
from shardsql.metadata.schema import Broadcast, Child
from shardsql.metadata.stored_classes import STORED_CLASSES
from tests.support.stored_placements import build_placement_with_all_fields, build_placements_with_defaults

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.json"


def test_format_1_loads_completely():
    placement = serialization.deserialize_placement(FORMAT_1.read_text(), 1, FORMAT_1)
    assert (
        serialization.deserialize_placement(
            serialization.serialize_placement(placement), serialization.FORMAT, FORMAT_1
        )
        == placement
    )
    assert placement.libraries["by_user"][3] == Library("dn2", "shop__by_user_03_g1")
    assert [index.columns for index in placement.tables["users"].indexes] == [("email",)]
    assert placement.tables["orders"].layout.split.rule.libraries == ("orders_0", "orders_1")
    assert (placement.tables["notes"].layout, placement.tables["products"].layout) == (
        Child("users", "user_id"),
        Broadcast(),
    )


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("format-1-all-fields.json", [build_placement_with_all_fields()]),
        ("format-1-defaults.jsonl", build_placements_with_defaults()),
    ],
)
def test_stored_names_and_defaults_are_those_of_format_1(file_name, expected):
    path = FORMAT_1.with_name(file_name)
    lines = path.read_text().splitlines()
    assert [serialization.deserialize_placement(line, 1, path) for line in lines] == expected
    assert list(map(serialization.serialize_placement, expected)) == lines


def find_fields(value):
    """Yield (class, field name, whether it has its default value) for every dataclass field within `value`."""
    if is_dataclass(value):
        for field in fields(value):
            item = getattr(value, field.name)
            default = field.default if field.default_factory is MISSING else field.default_factory()
            yield type(value), field.name, item == default
            yield from find_fields(item)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_fields(item)


def test_the_fixtures_cover_every_field_and_every_default():
    changed, unchanged = (
        set(find_fields(build_placement_with_all_fields())),
        set(find_fields(build_placements_with_defaults())),
    )
    for stored_class in STORED_CLASSES:
        for field in fields(stored_class.python_class):
            assert (stored_class.python_class, field.name, False) in changed
            assert field.default is MISSING or (stored_class.python_class, field.name, True) in unchanged


def test_an_unknown_field_is_refused():
    stored = FORMAT_1.read_text().replace('{"placement":{', '{"placement":{"region":"eu",')
    with pytest.raises(ClusterError, match=r"placement\.region"):
        serialization.deserialize_placement(stored, 1, FORMAT_1)


def test_a_newer_format_is_refused():
    with pytest.raises(ClusterError, match="needs a newer shardsql"):
        serialization.deserialize_placement(FORMAT_1.read_text(), serialization.FORMAT + 1, FORMAT_1)


def test_a_stored_function_is_imported_only_if_the_file_names_it(tmp_path):
    (tmp_path / "schema.yaml").write_text("name: shop")
    stored = FORMAT_1.read_text().replace('"function":"consistent_hash"', '"function":"elsewhere.rules:by_hand"')
    with pytest.raises(ClusterError, match=r"elsewhere\.rules:by_hand"):
        serialization.deserialize_placement(stored, 1, tmp_path / "schema.yaml")


@pytest.mark.parametrize(
    "spelling",
    ['"function": "rules:by_hand"', '"function":"rules\\u003aby_hand"', '"\\u0066unction":"rules:by_hand"'],
)
@pytest.mark.parametrize("file_text", ["name: shop", "# shop.rules:by_hand, rules:by_hand_too"])
def test_the_decoded_function_must_be_a_whole_name_in_the_file(tmp_path, spelling, file_text):
    (tmp_path / "schema.yaml").write_text(file_text)
    stored = FORMAT_1.read_text().replace('"function":"consistent_hash"', spelling)
    with pytest.raises(ClusterError, match="places rows by rules:by_hand"):
        serialization.deserialize_placement(stored, 1, tmp_path / "schema.yaml")
