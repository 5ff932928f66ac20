"""A PostgreSQL and a Kafka of the trial's own, with two relays and three consumer processes.

A second PostgreSQL stands for the provider that the external handler calls. A restore of ours does not undo its calls.
"""

import json
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import psycopg
from sqlalchemy import make_url

import outbox
from outbox import migrations
from outbox.console.sandbox.kafka import LocalKafka
from outbox.console.sandbox.postgres import LocalPostgres
from tests.chaos.losses import Losses
from tests.support.proxy import HOST, Proxy
from tests.support.running import Service
from tests.support.topics import Topics
from tests.support.waiting import wait_until

GROUP = "chaos"
TOPICS = ("single", "bulk", "calls")
COMPACTED = "single"  # the cleaner leaves the segment that is being written alone, so a trial sees every message
FIRST_PARTITIONS, MOST_PARTITIONS = 6, 10
FIRST_TYPE = "work"
RELAYS = ("relay-1", "relay-2")
CONSUMERS = ("consumer-1", "consumer-2", "consumer-3")
APPS = {"consumer-1": "app", "consumer-2": "async_app", "consumer-3": "django_app"}  # one form of handler in each
BEHIND_DATABASE_PROXY = ("relay-1", "consumer-1", "consumer-2")
LEASE_SECONDS, SESSION_SECONDS = 2, 3  # shorter than the defaults, for more takeovers a minute

TABLES = """
CREATE TABLE accounts (account int PRIMARY KEY, version bigint NOT NULL);
CREATE TABLE truth (event_id uuid, topic text, key text, version bigint, place int, behaviour text, type text)"""
EFFECTS_TABLE = """
CREATE TABLE effects (
    n bigserial PRIMARY KEY, event_id uuid, topic text, kafka_partition int, kafka_offset bigint, pid int,
    recorded_at timestamptz, idempotency_key text, last_called_at timestamptz DEFAULT now()
);
CREATE INDEX ON effects (recorded_at);
CREATE UNIQUE INDEX ON effects (idempotency_key) WHERE idempotency_key IS NOT NULL"""
PARTITIONS_AT_WORK = "SELECT DISTINCT topic, kafka_partition FROM effects WHERE recorded_at > %s"


@contextmanager
def new_system(folder, protocol):
    with ExitStack() as stack:
        yield System(stack, folder, protocol)


class System:
    def __init__(self, stack, folder, protocol):
        self.folder, self.release = folder, 0
        self.losses, self.partitions = Losses(), FIRST_PARTITIONS  # of each topic
        self.types = [FIRST_TYPE]  # those that a consumer has handlers for, if it starts now
        self.new_type = None  # one that the writers are recording too
        self.is_catching_up = False  # the writers slow down, or consumers on a busy machine might never do so
        self.provider = stack.enter_context(LocalPostgres({"fsync": "off"}))
        self.postgres = stack.enter_context(LocalPostgres())
        self.database_proxy = stack.enter_context(Proxy(self.postgres.port))
        self.kafka_proxy = stack.enter_context(Proxy())
        servers = f"{HOST}:{self.kafka_proxy.port}"
        session = str(SESSION_SECONDS * 1000)
        properties = {"advertised.listeners": f"PLAINTEXT://{servers}", "group.consumer.session.timeout.ms": session}
        properties["auto.create.topics.enable"] = "false"  # only the trial makes a deleted topic again
        self.kafka = LocalKafka(properties, brief=True)
        self.kafka_proxy.target_port = int(self.kafka.bootstrap_servers.rpartition(":")[2])
        stack.enter_context(self.kafka)

        self.settings = outbox.configure(
            database_url=self.postgres.url, bootstrap_servers=servers, lease_seconds=LEASE_SECONDS
        )
        migrations.migrate(self.settings)
        self.sql(TABLES)
        self.sql_on_effects(EFFECTS_TABLE)
        self.topics = Topics(servers)
        for name in TOPICS:
            self.topics.create(self.partitions, config_of(name), name=name)

        classic = {"session.timeout.ms": session, "heartbeat.interval.ms": 500} if protocol == "classic" else {}
        self._group = json.dumps({"group.protocol": protocol} | classic)
        self.processes = {}
        stack.callback(lambda: [process.end() for process in self.processes.values()])

    def start(self, name, **environment):
        settings = self.settings
        if name in BEHIND_DATABASE_PROXY:
            url = make_url(settings.database_url).set(port=self.database_proxy.port)
            settings = settings.model_copy(update={"database_url": url.render_as_string(hide_password=False)})
        log = self.folder / f"{name}.log"
        if name in RELAYS:
            self.processes[name] = Service(settings, log, "relay", **environment)
        else:
            app = "app" if "PYTHONPATH" in environment else APPS[name]  # the last release has only that form
            environment |= {
                "OUTBOX_KAFKA": self._group,
                "CHAOS_GROUP": GROUP,
                "CHAOS_FLAGS": str(self.folder),
                "CHAOS_TYPES": json.dumps(self.types),
                "CHAOS_PROVIDER_URL": self.provider.url,
            }
            self.processes[name] = Service(settings, log, "consume", f"tests.chaos.{app}:consumer", **environment)

    def stop(self, *names):
        for name in names:
            self.processes[name].terminate()
        for name in names:
            process = self.processes[name]
            assert process.wait(60) == 0, f"{name} did not stop cleanly:\n{process.log[-4000:]}"

    def check_alive(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} ended by itself:\n{process.log[-4000:]}"

    def sql(self, statement, *parameters):
        return _run(self.settings.database_url, statement, parameters)

    def sql_on_effects(self, statement, *parameters):
        """The rows from our database, and then those from the provider's."""
        return self.sql(statement, *parameters) + _run(self.provider.url, statement, parameters)

    def wait_for(self, condition, what, seconds=120):
        """For a condition that is too costly to test without a pause. A service that has ended fails the wait."""
        slow_from = time.monotonic() + 2

        def pause():
            self.is_catching_up = time.monotonic() > slow_from
            time.sleep(0.2)

        found = wait_until(lambda: self.check_alive() or condition() or pause(), seconds, what=what)
        self.is_catching_up = False
        return found

    def wait_for_every_partition(self):
        """Until each has had an effect of an event that is newer than this call, and so is past any earlier fault."""
        since = datetime.now(UTC)
        self.wait_for(
            lambda: len(self.sql_on_effects(PARTITIONS_AT_WORK, since)) == len(TOPICS) * self.partitions,
            "a new event to have its effect in every partition",
        )

    def last_effect(self):
        return self.sql("SELECT coalesce(max(n), 0) FROM effects")[0][0]

    def has_reported(self, name):
        return self.sql("SELECT 1 FROM outbox.processes WHERE name LIKE %s", f"%:{self.processes[name].pid}:%")

    def active_relay(self):
        pids = [int(holder.split(":")[-2]) for (holder,) in self.sql("SELECT holder FROM outbox.lease")]
        return next((name for name in RELAYS if self.processes[name].pid in pids), None)


def config_of(topic):
    """The broker's timestamps tell the order of arrivals across partitions."""
    return {"message.timestamp.type": "LogAppendTime", "cleanup.policy": "compact" if topic == COMPACTED else "delete"}


def _run(url, statement, parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else []
