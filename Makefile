PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as PINS="'SQLAlchemy<2.1'". Use a VENV of their own.
PINS ?=
# Arguments for pytest, such as ARGS="-x tests/integration/embedded/test_embedded.py".
ARGS ?=
# How many processes run the tests. With 0, pytest runs them itself.
# Three suit two cores, since the replication tests wait for about half of their time.
WORKERS ?= 3

BIN := $(VENV)/bin

.PHONY: bench demo test lint compliance model

demo: $(VENV)/installed-embedded
	$(BIN)/shardsql demo

# Each worker starts servers of its own, and takes whole files since their tests share clusters.
# tests/conftest.py puts the slowest files first; xdist would put those with the most tests first.
test: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Spider joins in on MariaDB if its plugin is installed, and mysqlclient if the `fast` extra is.
bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# SQLAlchemy's dialect suite, which needs a pytest process of its own.
compliance: $(VENV)/installed-dev
	$(BIN)/python -m pytest compliance -q --tables single $(ARGS)
	$(BIN)/python -m pytest compliance -q --tables sharded $(ARGS)

# Checks the model of the commit, recovery and failover protocol. Needs spin and gcc.
model: $(VENV)/installed-dev
	$(BIN)/python -m pytest model $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stem names an extra, so the demo does not wait for the test and lint tools.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
