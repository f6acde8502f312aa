"""The cases in data/plans/cases.yaml. With SHARDSQL_RECORD=1, tests record what they find instead of comparing it."""

import os
from pathlib import Path

import yaml

DIRECTORY = Path(__file__).parents[1] / "data" / "plans"
PLACEMENT_PATH = DIRECTORY / "placement.json"
IS_RECORDING = bool(os.environ.get("SHARDSQL_RECORD"))
_CASES_PATH = DIRECTORY / "cases.yaml"
_FIELD_ORDER = ("title", "sql", "execution", "plan")


def load_cases():
    return yaml.load(_CASES_PATH.read_text(), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def assert_recorded(case, field, actual):
    """Assert that `actual` equals `field` of `case`. When recording, save it there instead."""
    __tracebackhide__ = True
    if IS_RECORDING and actual != case.get(field):
        cases = [other | {field: actual} if other["title"] == case["title"] else other for other in load_cases()]
        ordered = [{name: other[name] for name in _FIELD_ORDER if name in other} for other in cases]
        _CASES_PATH.write_text("\n".join(_format_yaml([other]) for other in ordered))
    elif not IS_RECORDING:
        assert _format_yaml(actual) == _format_yaml(case.get(field)), "if this is intended, set SHARDSQL_RECORD=1"


def _format_yaml(value):
    return yaml.dump(value, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, width=118)
