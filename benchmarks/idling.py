"""What a relay and a consumer cost when there is nothing to do."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import psycopg
from sqlalchemy import make_url

import outbox
from benchmarks import usage
from benchmarks.case import Case, Figures, Target
from benchmarks.stage import POSTGRES, Stage, background, require, sql
from outbox.console.sandbox import LocalPostgres, Sandbox
from outbox.consumers import Consumer
from outbox.settings import Settings
from tests.support.waiting import wait_until

TOPIC, SETTLING_SECONDS, IDLE_SECONDS, MOST_STATEMENTS = "idle", 5, 10, 10
COUNTING = {"shared_preload_libraries": "pg_stat_statements"}
STATEMENTS = "SELECT coalesce(sum(calls), 0)::float8 FROM pg_stat_statements WHERE userid = %s::regrole"

idler = Consumer("idler")
idler.handler(TOPIC)(lambda event, session: None)


def idle(stage: Stage) -> Iterator[Figures]:
    for rates in _watched(stage):
        relay, consumer = rates["relay_statements"], rates["consumer_statements"]
        yield {"ours": relay + consumer, "relay": relay, "consumer": consumer}


def idle_cpu(stage: Stage) -> Iterator[Figures]:
    for rates in _watched(stage):
        yield {"ours": rates["relay_cpu"] * 100, "consumer": rates["consumer_cpu"] * 100}


@cache
def _watched(stage: Stage) -> list[Figures]:
    """Each run's use for a second. It has a server of its own, because counting statements would slow other cases."""
    stage.topics.create(6, name=TOPIC)
    with (
        LocalPostgres(POSTGRES | COUNTING) as postgres,
        replace(stage, services=Sandbox(postgres, stage.services.kafka)).database() as settings,
        background(_as_new_role(settings, "relay"), "relay") as relay,
        background(_as_new_role(settings, "consumer"), "consume", f"{__name__}:idler") as consumer,
    ):
        sql(settings, "CREATE EXTENSION pg_stat_statements")
        with psycopg.connect(str(settings.database_url)) as connection:
            outbox.record(connection, TOPIC, {})
        wait_until(lambda: sql(settings, "SELECT count(*) FROM outbox.processed_events"))  # so both are at work
        time.sleep(SETTLING_SECONDS)

        def used() -> Figures:
            require(relay.poll() is None and consumer.poll() is None, "the relay or the consumer has exited")
            totals = {"seconds": time.monotonic()}
            for role, process in {"relay": relay, "consumer": consumer}.items():
                totals[f"{role}_statements"] = sql(settings, STATEMENTS, role)
                totals[f"{role}_cpu"] = usage.cpu_seconds(process.pid)
            return totals

        runs = []
        for _ in range(stage.runs):
            before = used()
            time.sleep(IDLE_SECONDS)
            spent = {name: total - before[name] for name, total in used().items()}
            runs.append({name: amount / spent["seconds"] for name, amount in spent.items()})
        return runs


def _as_new_role(settings: Settings, role: str) -> Settings:
    """The server counts statements by role."""
    url = make_url(str(settings.database_url))
    sql(settings, f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{url.password}'")
    return settings.model_copy(update={"database_url": url.set(username=role).render_as_string(hide_password=False)})


FEW = Target(f"at most {MOST_STATEMENTS}", lambda figures: figures["ours"] <= MOST_STATEMENTS)
CASES = {"idle": Case("SQL statements from an idle relay and an idle consumer", "", "statements/s", idle, FEW)}
EXTRAS = {"idle_cpu": Case("An idle relay", "", "% of a core", idle_cpu)}
