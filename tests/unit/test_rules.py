"""The rule functions.

data/placement.json holds placements computed by Cobar, Apache ShardingSphere 5.5.2, libmemcached 1.1.4 and redis-py;
each case's `made_by` says which.
"""

import json
import pickle
import random
from collections import Counter
from dataclasses import FrozenInstanceError, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zlib import crc32

import pytest

from shardsql.errors import DataError, get_error_message
from shardsql.rules import Rule, RuleError

PLACEMENTS = json.loads((Path(__file__).parents[1] / "data" / "placement.json").read_text(encoding="utf-8"))
KINDS = ("integer", "date", "binary", "text", "weights")


def make_rule(function, size, **options):
    return Rule("r", function, ("dn1",) * size, options)


def by_digit(key, libraries, position=-1, **_):
    return int(str(key)[position]) % libraries


def constant(key, libraries, result):
    return result


RULES = {
    "routing_table": make_rule("routing_table", 7),
    "integer pins": make_rule("routing_table", 7, pins={42: 3}),
    "text pins": make_rule("routing_table", 7, pins={42: 3, "42": 5, "é": 1}),
    "crc32": make_rule("hash_mod", 7),
    "java": make_rule("hash_mod", 7, hash="java"),
    "java_int": make_rule("hash_mod", 7, hash="java_int"),
    "long": make_rule("partition_by_long", 5, count=[2, 3], length=[4, 9]),
    "string": make_rule("partition_by_string", 4, count=4, length=5, slice=-2),
    "range": make_rule("range", 4, bounds=[-20, 0, 35]),
    "dates": make_rule("range", 3, bounds=[date(2024, 1, 1), datetime(2025, 1, 1, 12)]),
    "ring": make_rule("consistent_hash", 3, virtual_nodes=10, weights=[1, 2, 1]),
    "slots": make_rule("hash_slots", 7),
    "user": make_rule(f"{__name__}:by_digit", 7, more={1: [date(2024, 1, 1), None, 0.5], "1": {"date": "x"}}),
}


@pytest.mark.parametrize("case", PLACEMENTS, ids=lambda case: case["made_by"])
def test_keys_map_to_the_same_libraries_as_in_the_original_system(case):
    rule = make_rule(size=case["libraries"], **case["rule"])
    assert [[key, rule.library_of(key)] for key, _ in case["vectors"]] == case["vectors"]


@pytest.mark.parametrize("name", RULES)
def test_null_is_in_library_0(name):
    assert RULES[name].library_of(None) == 0


@pytest.mark.parametrize("name", ["routing_table", "text pins", "crc32", "ring", "slots"])
def test_text_and_dates_are_hashed_as_their_bytes(name):
    library_of = RULES[name].library_of
    texts = ["", "é", "42", "😀", *map(str, range(50))]
    assert [library_of(text) for text in texts] == [library_of(text.encode()) for text in texts]
    assert library_of(date(2024, 2, 29)) == library_of(b"2024-02-29")
    assert library_of(datetime(2024, 2, 29, 1, 2, 3)) == library_of(b"2024-02-29T01:02:03")


def test_crc32():
    assert make_rule("hash_mod", 4096).library_of(123456789) == 0xCBF43926 % 4096
    assert make_rule("routing_table", 4096).library_of("123456789") == 0xCBF43926 % 4096
    assert make_rule("hash_mod", 4096).library_of(True) == crc32(b"1") % 4096


def test_pins_tell_integers_from_text():
    assert [RULES["text pins"].library_of(key) for key in (42, "42", "é", 43)] == [3, 5, 1, 1]


def test_java_int_hashes_a_wider_key_as_a_long():
    keys = [2**31, -(2**31) - 1, 2**40 + 5, 2**64 - 1]
    assert list(map(RULES["java_int"].library_of, keys)) == list(map(RULES["java"].library_of, keys))


def test_slots_may_total_anything():
    rule = make_rule("partition_by_long", 2, count=2, length=1024)
    assert [rule.library_of(key) for key in (0, 1023, 1024, 2047, 2048, -1, "+01024")] == [0, 0, 1, 1, 0, 1, 1]


def test_a_bound_starts_the_next_library():
    assert [RULES["range"].library_of(key) for key in (-21, -20, -1, 0, 34, 35, 2**70)] == [0, 1, 1, 2, 2, 3, 3]
    keys = [date(2023, 12, 31), date(2024, 1, 1), date(2025, 1, 1), datetime(2025, 1, 1, 12, tzinfo=UTC), "2026-01-01"]
    assert [RULES["dates"].library_of(key) for key in keys] == [0, 1, 1, 2, 2]


def measure_remapping(function, size):
    """Return the fraction of keys that change library when one is added, and their new libraries."""
    before, after = make_rule(function, size).library_of, make_rule(function, size + 1).library_of
    keys = random.Random(size).sample(range(10**12), 10_000)
    targets = [after(key) for key in keys if before(key) != after(key)]
    return len(targets) / len(keys), set(targets)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 20])
def test_a_growing_ring_moves_only_the_new_librarys_share(size):
    share, targets = measure_remapping("consistent_hash", size)
    assert share == pytest.approx(1 / (size + 1), rel=0.25)
    assert targets == {size}


@pytest.mark.parametrize("size", [1, 2, 3, 7, 20])
def test_a_growing_hash_mod_moves_nearly_everything(size):
    assert measure_remapping("hash_mod", size)[0] == pytest.approx(size / (size + 1), abs=0.02)


def test_weights_set_shares_of_the_ring():
    counts = Counter(map(make_rule("consistent_hash", 2, weights=[1, 3]).library_of, range(10_000)))
    assert counts[1] == pytest.approx(7500, rel=0.1)


@pytest.mark.parametrize("name", [name for name in RULES if name != "dates"])
def test_libraries_between_agrees_with_trying_every_key(name):
    rule, rng = RULES[name], random.Random(0)
    for _ in range(300):
        low = rng.randrange(-80, 80)
        high = low + rng.randrange(-3, rng.choice([5, 80]))
        assert rule.get_libraries_in_range(low, high) == set(map(rule.library_of, range(low, high + 1)))


def test_libraries_between_dates_agrees_with_trying_every_hour():
    rule, rng = RULES["dates"], random.Random(0)
    for _ in range(300):
        low = datetime(rng.choice([2023, 2024]), 12, 30) + timedelta(hours=rng.randrange(96))
        hours = rng.randrange(-3, 60)
        expected = {rule.library_of(low + timedelta(hours=hour)) for hour in range(hours + 1)}
        assert rule.get_libraries_in_range(low, low + timedelta(hours=hours)) == expected


@pytest.mark.parametrize(
    ("rule", "low", "high", "expected"),
    [
        (RULES["range"], None, -1, {0, 1}),
        (RULES["range"], 0, None, {2, 3}),
        (RULES["range"], -(10**30), 10**30, {0, 1, 2, 3}),
        (RULES["range"], date(2024, 1, 1), None, None),
        (RULES["dates"], date(2024, 6, 1), datetime(2025, 1, 1, 11), {1}),
        (RULES["dates"], 20240601, None, None),
        (RULES["long"], 0, 10**30, {0, 1, 2, 3, 4}),
        (RULES["long"], 0, None, None),
        (make_rule("partition_by_long", 4, count=4, length=10**9), 3 * 10**9, 5 * 10**9 - 1, {3, 0}),
        (RULES["ring"], 0, 10**30, None),
        (RULES["crc32"], None, 5, None),
        (RULES["crc32"], date(2024, 1, 1), date(2024, 1, 2), None),
        (make_rule(f"{__name__}:by_digit", 2, position=1), 5, 15, None),
    ],
)
def test_libraries_between_open_long_and_foreign_ends(rule, low, high, expected):
    assert rule.get_libraries_in_range(low, high) == expected


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        (["routing_table", "integer pins", "crc32", "ring"], "integer date binary text weights"),
        (["text pins", "slots", "user"], "integer date binary text"),
        (["java", "java_int", "string"], "integer date text"),
        (["long"], "integer text"),
        (["range"], "integer"),
        (["dates"], "date"),
    ],
)
def test_kinds_of_key(names, taken):
    for name in names:
        assert [kind for kind in KINDS if RULES[name].get_key_kind_error(kind) is None] == taken.split()


def test_an_unsupported_key_error_gives_a_workaround():
    assert "utf8mb4_bin, or set `exact_text: true`" in RULES["slots"].get_key_kind_error("weights")
    assert "takes date keys, not text ones; choose another key column" in RULES["dates"].get_key_kind_error("weights")


@pytest.mark.parametrize(
    ("rule", "key", "cause"),
    [
        (RULES["long"], "5 boxes", "'5 boxes': it is not an integer"),
        (RULES["range"], date(2024, 1, 1), "it is not an integer"),
        (RULES["dates"], 5, "it is not a date"),
        (RULES["dates"], "0000-00-00", "it is not a date"),
        (RULES["java"], b"x", "takes no bytes keys"),
        (RULES["routing_table"], 1.5, "takes no float keys"),
        (RULES["user"], "x", "by_digit raised ValueError"),
        (make_rule(f"{__name__}:constant", 2, result=2), 1, "returned 2, but the libraries are 0-1"),
        (make_rule(f"{__name__}:constant", 2, result=-1), 1, "returned -1"),
        (make_rule(f"{__name__}:constant", 2, result="1"), 1, "returned '1'"),
    ],
)
def test_a_key_that_the_function_cannot_take(rule, key, cause):
    with pytest.raises(DataError) as raised:
        rule.library_of(key)
    assert get_error_message(raised.value).startswith(f"rule 'r' cannot place the key {key!r}: ")
    assert cause in get_error_message(raised.value)


def test_a_users_function_gets_the_key_the_library_count_and_its_options():
    assert make_rule(f"{__name__}:by_digit", 5, position=0).library_of(812) == 3


@pytest.mark.parametrize("name", RULES)
def test_a_rule_survives_storage(name):
    rule = replace(RULES[name], exact_text=True)
    stored = json.loads(json.dumps(rule.to_json(), sort_keys=True))
    for copy in (Rule.from_json("r", stored), pickle.loads(pickle.dumps(rule))):
        assert (copy, hash(copy)) == (rule, hash(rule))


def test_rules_compare_by_meaning():
    assert make_rule("hash_mod", 2) == make_rule("hash_mod", 2, hash="crc32") != make_rule("hash_mod", 2, hash="java")
    assert make_rule("consistent_hash", 2) == make_rule("consistent_hash", 2, virtual_nodes=160, weights=[1, 1])
    assert make_rule("range", 2, bounds=["2024-01-01"]) == make_rule("range", 2, bounds=[date(2024, 1, 1)])
    assert make_rule("partition_by_string", 2, count=2, length=8, slice=8) == make_rule(
        "partition_by_string", 2, count=[2], length=[8], slice="0:8"
    )


def test_a_rule_cannot_change():
    pins = {1: 0}
    rule = make_rule("routing_table", 2, pins=pins)
    pins[1] = 1
    assert (rule.library_of(1), rule.options) == (0, {"pins": {1: 0}})
    with pytest.raises(FrozenInstanceError):
        rule.function = "hash_mod"


@pytest.mark.parametrize(
    ("function", "size", "options", "message"),
    [
        ("modulo", 2, {}, "`function` must be routing_table, "),
        ("no_such_module:f", 2, {}, "`function` no_such_module:f cannot be imported: No module"),
        ("math:pi", 2, {}, "`function` math:pi is not callable"),
        ("math:gcd", 2, {"x": {1}}, "`x` must be made of text, numbers"),
        ("hash_slots", 0, {}, "`libraries` must list 1 to 4096 libraries, not 0"),
        ("hash_slots", 4097, {}, "`libraries` must list 1 to 4096 libraries, not 4097"),
        ("hash_slots", 2, {"hash": "java"}, "`hash` is not an option of hash_slots"),
        ("hash_mod", 2, {"hash": "md5"}, "`hash` must be crc32, java or java_int"),
        ("routing_table", 2, {"pins": [1]}, "`pins` must map keys to library numbers"),
        ("routing_table", 2, {"pins": {1.5: 0}}, "`pins` takes integer and text keys"),
        ("routing_table", 2, {"pins": {7: 2}}, "`pins` puts 7 in library 2, but the libraries are 0-1"),
        ("partition_by_long", 2, {"count": 2}, "`length` is missing"),
        ("partition_by_long", 2, {"count": 2, "length": 0}, "`length` must be a whole number above 0"),
        ("partition_by_long", 2, {"count": [1, 1], "length": 4}, "`length` must have as many entries as `count`"),
        ("partition_by_long", 2, {"count": 3, "length": 4}, "`libraries` lists 2, but `count` adds up to 3"),
        ("partition_by_string", 2, {"count": 2, "length": 4, "slice": "1:2:3"}, "`slice` must be a length or"),
        ("range", 2, {"bounds": 5}, "`bounds` must be a list"),
        ("range", 3, {"bounds": [5, 5]}, "`bounds` must rise, but 5 follows 5"),
        ("range", 3, {"bounds": [20230101, "2024-01-01"]}, "`bounds` must be all integers, or all dates"),
        ("range", 2, {"bounds": ["2024-02-30"]}, "`bounds` must be all integers, or all dates"),
        ("range", 2, {"bounds": ["20240101"]}, "`bounds` must be all integers, or all dates"),
        ("range", 2, {"bounds": ["2024-01-01T00:00Z"]}, "`bounds` must be .* no time zone"),
        ("range", 2, {"bounds": [1, 2]}, "`libraries` lists 2, but `bounds` makes 3"),
        ("consistent_hash", 2, {"virtual_nodes": True}, "`virtual_nodes` must be a whole number"),
        ("consistent_hash", 2, {"virtual_nodes": 10**9}, "`virtual_nodes` times the sum of `weights` must be at most"),
        ("consistent_hash", 2, {"weights": [1]}, "`weights` must have one entry for each library: 2, not 1"),
    ],
)
def test_an_invalid_rule_names_the_option(function, size, options, message):
    with pytest.raises(RuleError, match=message) as raised:
        make_rule(function, size, **options)
    assert message.startswith(f"`{raised.value.option}`")


def test_buckets_are_interleaved_across_the_libraries():
    rule = Rule("r", "range", ("dn1", "dn2"), {"bounds": [10, 20, 30]}, buckets=4)
    assert [rule.library_of(key) for key in (0, 10, 20, 30)] == [0, 1, 0, 1]
    assert (rule.get_libraries_in_range(21, 25), rule.get_libraries_in_range(15, 25)) == ({0}, {0, 1})
    assert Rule.from_json("r", rule.to_json()) == rule
