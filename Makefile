PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SQLALCHEMY_20 := $(CURDIR)/.venv/sqlalchemy-2.0
PROCESSES ?= 3
POSTGRES_VERSIONS ?= 14 18
TESTS ?= -m "not long"

.PHONY: setup demo test test-long test-asyncpg test-django test-sql test-versions lint bench chaos lock

# Compiled as pip would for a wheel, or under PYTHONDONTWRITEBYTECODE every process that we start would do it again.
setup: .venv/ready
	@scripts/install-system-packages postgresql
	@$(BIN)/python -m compileall -q outbox relay consumers console migrations tests benchmarks

.venv/ready: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(SQLALCHEMY_20) SQLAlchemy==2.0.59
	touch $@

demo: setup
	$(BIN)/outbox demo

# Under SQLAlchemy 2.0, a test that has a variant for each driver leaves psycopg 3 and Django to test-long.
test: setup
	$(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal -m "not long"
	PYTHONPATH=$(SQLALCHEMY_20) $(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal -m "sqlalchemy and not long" \
	    -k "not django and (psycopg2 or not psycopg)"

test-long: setup
	scripts/install-system-packages chromium nginx firefox
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long
	PYTHONPATH=$(SQLALCHEMY_20) $(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal -m sqlalchemy

test-asyncpg: setup
	$(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal -p tests.support.asyncpg_store $(TESTS) tests/consumers

# The lock file is for Python 3.11, and so has Django's long-term release.
test-django: setup
	$(PYTHON) -m venv .venv/django
	.venv/django/bin/pip install --quiet --upgrade --editable '.[dev,dashboard]' 'django>=6'
	.venv/django/bin/pytest tests/outbox/django tests/consumers/forms/test_promises.py -k django

test-sql: TESTS = -p tests.support.sql_subset -m sql
test-sql: test-versions

# A version that the machine lacks is installed for the run, in a folder that `nobody` can enter.
test-versions: setup
	@set -eu; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; trap 'exit 1' INT TERM; chmod 755 "$$scratch"; \
	for version in $(POSTGRES_VERSIONS); do \
	    home=/usr/lib/postgresql/$$version; \
	    if [ ! -x "$$home/bin/postgres" ]; then \
	        command -v micromamba >/dev/null || { echo "PostgreSQL $$version is not in $$home. Install it, or" \
	            "micromamba, or run: SANDBOX_POSTGRES_BIN=FOLDER make test" >&2; exit 1; }; \
	        home=$$scratch/$$version; \
	        micromamba create --yes --quiet --prefix "$$home" --override-channels --channel conda-forge "postgresql=$$version"; \
	    fi; \
	    "$$home/bin/postgres" --version; \
	    SANDBOX_POSTGRES_BIN=$$home/bin $(BIN)/pytest --numprocesses $(PROCESSES) --dist worksteal $(TESTS); \
	done

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict --package outbox
	$(BIN)/lint-imports --no-cache

bench: setup
	$(BIN)/python -m benchmarks

chaos: setup
	$(BIN)/python -m tests.chaos

lock:
	uv pip compile --quiet --upgrade --extra dev --extra dashboard --no-header --no-annotate --python-version 3.11 pyproject.toml -o requirements.txt
