# Untried: actionlint accepts it, and GitHub has not run it.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  SANDBOX_DOCKER: "0"  # the runner has an engine, and the tests are known to pass on local servers
  SANDBOX_REAL_BROKER: "1"

jobs:
  test:
    name: ${{ matrix.run }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        run:
          - .ci/run
          - make test-long
          # Every test each week, and otherwise those that cover the SQL.
          - make ${{ github.event_name == 'schedule' && 'test-versions' || 'test-sql' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # the upgrade tests run the last release, which they take from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "17"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/outbox
          key: jars-${{ hashFiles('console/sandbox/pom.xml') }}
      - run: scripts/install-system-packages postgresql pgbouncer
      - run: ${{ matrix.run }}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      COMPOSE_FILE: deploy/compose.yml
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: echo "POSTGRES_PASSWORD=$(openssl rand -hex 16)" >> "$GITHUB_ENV"
      - run: docker compose up --build --detach relay
      - name: The relay reaches PostgreSQL and Kafka
        run: curl --fail --retry 30 --retry-delay 2 --retry-all-errors http://127.0.0.1:9464/readyz
      - if: failure()
        run: docker compose logs
