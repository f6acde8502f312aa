"""`shardsql demo`, the first thing that a new user runs."""

import os
import subprocess
import sys

from shardsql.cli import demo_shop


def run_cli(*arguments, **environment):
    command = [sys.executable, "-m", "shardsql", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_it_leaves_nothing_behind(tmp_path_factory):
    temp_directory = tmp_path_factory.mktemp("tmp")
    process = run_cli("demo", TMPDIR=str(temp_directory))
    assert process.returncode == 0, process.stderr
    assert "Moved 30 libraries" in process.stdout
    assert not list(temp_directory.glob("shardsql-demo-*"))
    assert f"--datadir={temp_directory}" not in subprocess.check_output(["ps", "axww"], text=True)


def test_the_shop_that_it_keeps_opens_again_and_is_never_overwritten(tmp_path):
    shop = tmp_path / "shop"
    process = run_cli("demo", "--keep", shop)
    assert process.returncode == 0, process.stderr
    second_run = run_cli("demo", "--keep", shop)
    assert (second_run.returncode, second_run.stderr) == (1, f"Error: {shop} is not empty; name a new directory\n")
    count_process = run_cli("--schema", shop / "schema.yaml", "sql", "SELECT COUNT(*) AS n FROM users")
    assert count_process.stdout.split() == ["n", str(demo_shop.USER_COUNT)], count_process.stderr
