"""The warnings of `shardsql check` about the settings of one server."""

import json

import pytest

from tests.support import LAYOUTS

SETTING = "innodb_native_foreign_keys"


def list_warned_datanodes(cluster):
    process = cluster.cli("check", "--json")
    assert process.returncode == 0, process.stderr
    findings = json.loads(process.stdout)["findings"]
    return [item["subject"] for item in findings if item["level"] == "warning" and SETTING in item["message"]]


def read_setting(server):
    return dict(server.run(f"SHOW VARIABLES LIKE '{SETTING}'")).get(SETTING)


def test_no_foreign_key_warning_for_a_server_without_the_setting(make_cluster):
    cluster = make_cluster({"r": LAYOUTS["one_each"]}, {})
    if read_setting(cluster.servers[0]):
        pytest.skip(f"the server has {SETTING}")
    assert list_warned_datanodes(cluster) == []


def test_foreign_key_warning_names_only_the_server_with_native_checks_off(make_server, make_cluster):
    if not read_setting(make_cluster({}, {}).servers[0]):
        pytest.skip(f"{SETTING} needs MySQL 9.6 or later")
    servers = [make_server(f"--{SETTING}={value}") for value in ("ON", "OFF")]
    assert list_warned_datanodes(make_cluster({"r": LAYOUTS["one_each"]}, {}, servers)) == ["dn2"]
