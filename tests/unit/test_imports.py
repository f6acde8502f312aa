"""Large dependencies are imported lazily."""

import subprocess
import sys

import pytest

import shardsql

LARGE_DEPENDENCIES = {"asyncio", "sqlalchemy", "sqlglot"}


@pytest.mark.parametrize(
    ("code", "needed"),
    [("import shardsql", set()), ("import shardsql.cli", set()), ("from shardsql import connect", {"sqlglot"})],
)
def test_large_dependencies_are_imported_on_first_use(code, needed):
    modules = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert LARGE_DEPENDENCIES.intersection(modules.split()) == needed


def test_every_public_name_is_there():
    assert [name for name in shardsql.__all__ if not hasattr(shardsql, name)] == []
