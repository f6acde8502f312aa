"""Check protocol.pml with Spin: it holds with every safeguard, and fails without any one of them."""

import re
import subprocess
from pathlib import Path

import pytest

MODEL_PATH = Path(__file__).with_name("protocol.pml")
DECIDERS = ["REPLICATED", "PLAIN"]


def run_verifier(directory, **definitions):
    """Build the verifier in `directory` with the preprocessor `definitions`, run it, and return its output."""
    # Breadth-first search is faster only for the properties whose counterexamples are short.
    is_short = definitions.get("FORBIDDEN") in ("lost_write", "lost_read", "stale_read")
    commands = [
        ["spin", *(f"-D{name}={value}" for name, value in definitions.items()), "-a", MODEL_PATH],
        ["cc", "-w", "-DSAFETY", *["-DBFS"] * is_short, "-o", "pan", "pan.c"],
        ["./pan", "-E", "-n", "-m100000", "-w22"],  # -E: a process that blocks for ever has crashed or refused.
    ]
    for command in commands:
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300, check=False)
        assert process.returncode == 0, f"{command[0]} failed:\n{process.stdout}{process.stderr}"
    return process.stdout


def assert_no_violation(output):
    assert "Full statespace search" in output, output
    assert "errors: 0" in output, output
    assert not re.search("Search not completed|max search depth too small|out of memory", output), output


def assert_violation(output, expected_property):
    assert re.search(rf"assertion violated\W+{expected_property}\b", output), output


@pytest.mark.parametrize("decider", DECIDERS)
def test_every_property_holds_with_all_safeguards(tmp_path, decider):
    assert_no_violation(run_verifier(tmp_path, DECIDER=decider))


@pytest.mark.parametrize("decider", DECIDERS)
def test_commit_deletion_and_promotion_are_reachable(tmp_path, decider):
    assert_violation(run_verifier(tmp_path, DECIDER=decider, FORBIDDEN="complete_run"), "complete_run")


@pytest.mark.parametrize(
    ("disabled", "decider", "expected_property"),
    [
        ("SOFT_KILL", "REPLICATED", "lost_read"),
        ("KILL_CHECK", "PLAIN", "torn_transaction"),
        ("DECISION_PROOF", "REPLICATED", "torn_transaction"),
        ("DELETION_PROOF", "PLAIN", "torn_transaction"),
        ("RESTART_PROOF", "REPLICATED", "lost_read"),
        ("LEASE", "REPLICATED", "stale_read"),
        ("LEASE_WAIT", "REPLICATED", "stale_read"),
        ("DOUBT_RECORD", "REPLICATED", "lost_write"),
        ("WITNESS_CAS", "REPLICATED", "lost_write"),
        ("NEWEST_RECORD", "REPLICATED", "lost_write"),
    ],
)
def test_each_safeguard_is_necessary(tmp_path, disabled, decider, expected_property):
    output = run_verifier(tmp_path, DECIDER=decider, DISABLED=disabled, FORBIDDEN=expected_property)
    assert_violation(output, expected_property)


@pytest.mark.parametrize(
    ("disabled", "expected_property"),
    [("SOFT_KILL+KILL_CHECK", "lost_write"), ("DECISION_PROOF+RESTART_PROOF", "torn_transaction")],
)
def test_overlapping_safeguards_are_necessary_without_foreign_kills(tmp_path, disabled, expected_property):
    output = run_verifier(
        tmp_path, DECIDER="REPLICATED", DISABLED=disabled, FOREIGN_KILL="false", FORBIDDEN=expected_property
    )
    assert_violation(output, expected_property)
