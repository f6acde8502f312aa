"""GTID arithmetic, and the settings."""

import pytest

import shardsql
from shardsql.cluster.replication.status import GtidSet
from shardsql.metadata.schema import MemberPreference, ReadSettings, SentinelSettings

A, B = "3e11fa47-71ca-11e1-9e33-c80aa9429562", "5b22fa47-71ca-11e1-9e33-c80aa9429562"


@pytest.mark.parametrize(
    ("position", "other_position", "covered"),
    [
        (f"{A}:1-5", "", True),
        (f"{A}:1-5,\n{B}:1", f"{B}:1,{A}:2-4", True),
        (f"{A}:1-3:5-9", f"{A}:1-5", False),
        (f"{A}:1-3,{A}:4-9", f"{A}:2-8", True),
        (f"{A}:1-9", f"{A}:1:tagged:1", False),
        (f"{A}:1-9", f"{B}:1", False),
        ("0-1-10,1-1-3", "0-2-9", True),
        ("0-1-10", "0-1-11", False),
        ("0-1-10", "1-1-1", False),
    ],
)
def test_one_position_covers_another(position, other_position, covered):
    assert GtidSet.parse(position).is_superset(GtidSet.parse(other_position)) == covered


def load_datanode_schema(tmp_path, text):
    (path := tmp_path / "schema.yaml").write_text(f"name: shop\ndatanodes:\n  dn1: {text}")
    return shardsql.load_schema(path)


def test_settings(tmp_path):
    schema = load_datanode_schema(
        tmp_path,
        "{url: mysql://a, priority: 7, replicas: [mysql://b, {url: mysql://c, weight: 0}]}\n"
        "reads: {source: replica, balancer: hash, max_lag: 2, wait: 0}\nsentinels: {count: 5, down_after: 0.5}",
    )
    datanode = schema.datanodes["dn1"]
    assert datanode.preferences == {
        datanode.primary: MemberPreference(1, 7),
        datanode.replicas[1]: MemberPreference(0, 100),
    }
    assert (schema.reads, schema.sentinels) == (ReadSettings("replica", "hash", 2, 0), SentinelSettings(5, 0.5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{url: mysql://a, replicas: [mysql://other@a:3306]}", "lists a:3306 twice"),
        ("{url: mysql://a, replicas: [{url: mysql://b, wieght: 2}]}", "did you mean 'weight'"),
        ("{url: mysql://a, replicas: [{url: mysql://b, weight: -1}]}", "weight' is invalid"),
        ("mysql://a\nreads: {balancer: random}", "round_robin"),
        ("mysql://a\nsentinels: {count: 0}", "must be above 0"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    with pytest.raises(shardsql.SchemaError, match=message):
        load_datanode_schema(tmp_path, text)
