"""A PostgreSQL and a Kafka of the trial's own, with two relays and three consumer processes."""

import json
from contextlib import ExitStack, contextmanager

import psycopg
from sqlalchemy import make_url

import outbox
from outbox import migrations
from outbox.console.sandbox.kafka import LocalKafka
from outbox.console.sandbox.postgres import LocalPostgres
from tests.support.proxy import HOST, Proxy
from tests.support.running import Service
from tests.support.topics import Topics

GROUP = "chaos"
TOPICS = ("single", "bulk", "calls")
RELAYS = ("relay-1", "relay-2")
CONSUMERS = ("consumer-1", "consumer-2", "consumer-3")
BEHIND_DATABASE_PROXY = ("relay-1", "consumer-1")
LEASE_SECONDS, SESSION_SECONDS = 2, 3  # shorter than the defaults, for more takeovers a minute

TABLES = """
CREATE TABLE accounts (account int PRIMARY KEY, version bigint NOT NULL);
CREATE TABLE truth (event_id uuid, topic text, key text, version bigint, place int, behaviour text);
CREATE TABLE effects (
    n bigserial PRIMARY KEY, event_id uuid, topic text, kafka_partition int, kafka_offset bigint, pid int,
    idempotency_key text
);
CREATE UNIQUE INDEX ON effects (idempotency_key) WHERE idempotency_key IS NOT NULL"""


@contextmanager
def new_system(folder, protocol):
    with ExitStack() as stack:
        yield System(stack, folder, protocol)


class System:
    def __init__(self, stack, folder, protocol):
        self.folder, self.release = folder, 0
        self.postgres = stack.enter_context(LocalPostgres())
        self.database_proxy = stack.enter_context(Proxy(self.postgres.port))
        self.kafka_proxy = stack.enter_context(Proxy())
        servers = f"{HOST}:{self.kafka_proxy.port}"
        session = str(SESSION_SECONDS * 1000)
        properties = {"advertised.listeners": f"PLAINTEXT://{servers}", "group.consumer.session.timeout.ms": session}
        self.kafka = LocalKafka(properties, brief=True)
        self.kafka_proxy.target_port = int(self.kafka.bootstrap_servers.rpartition(":")[2])
        stack.enter_context(self.kafka)

        self.settings = outbox.configure(
            database_url=self.postgres.url, bootstrap_servers=servers, lease_seconds=LEASE_SECONDS
        )
        migrations.migrate(self.settings)
        self.sql(TABLES)
        self.topics = Topics(servers)
        for name in TOPICS:
            self.topics.create(6, name=name)

        classic = {"session.timeout.ms": session, "heartbeat.interval.ms": 500} if protocol == "classic" else {}
        self._group = json.dumps({"group.protocol": protocol} | classic)
        self.processes = {}
        stack.callback(lambda: [process.end() for process in self.processes.values()])

    def start(self, name):
        settings = self.settings
        if name in BEHIND_DATABASE_PROXY:
            url = make_url(settings.database_url).set(port=self.database_proxy.port)
            settings = settings.model_copy(update={"database_url": url.render_as_string(hide_password=False)})
        log = self.folder / f"{name}.log"
        if name in RELAYS:
            self.processes[name] = Service(settings, log, "relay")
        else:
            environment = {"OUTBOX_KAFKA": self._group, "CHAOS_FLAGS": str(self.folder)}
            self.processes[name] = Service(settings, log, "consume", "tests.chaos.app:consumer", **environment)

    def check_alive(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} ended by itself:\n{process.log[-4000:]}"

    def sql(self, statement, *parameters):
        with psycopg.connect(self.settings.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def last_effect(self):
        return self.sql("SELECT coalesce(max(n), 0) FROM effects")[0][0]

    def active_relay(self):
        pids = [int(holder.split(":")[-2]) for (holder,) in self.sql("SELECT holder FROM outbox.lease")]
        return next((name for name in RELAYS if self.processes[name].pid in pids), None)
