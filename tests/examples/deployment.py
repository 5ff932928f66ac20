"""examples/shop, started with the commands of its README, and seen from outside."""

import csv
import io
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from email import message_from_bytes, policy

import psycopg
import requests
from sqlalchemy import NullPool, create_engine, make_url

import outbox
from tests.support.running import ROOT
from tests.support.waiting import wait_until

SHOP = ROOT / "examples" / "shop"
SAMPLES = 12_000
# The third page of a report's second chunk: 5,000 orders are committed, and the chunk has reported 8,000.
MIDWAY = 7_001
INVOICES = 0

# An insert waits while a test holds the advisory lock of its page's first order, or that of INVOICES.
GATES = f"""
CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_advisory_xact_lock_shared(coalesce(split_part(to_jsonb(NEW) ->> 'csv', ',', 1)::bigint, {INVOICES}));
    RETURN NEW;
END $$;
CREATE TRIGGER gate AFTER INSERT ON report_pages FOR EACH ROW EXECUTE FUNCTION gate();
CREATE TRIGGER gate AFTER INSERT ON invoices FOR EACH ROW EXECUTE FUNCTION gate()"""

WAITING = """
SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND %s = ANY (pg_blocking_pids(pid))"""


class Inbox:
    """An aiosmtpd handler."""

    def __init__(self):
        self.received = []

    async def handle_DATA(self, server, session, envelope):
        self.received.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"

    def of(self, address):
        return [message for recipients, message in self.received if recipients == [address]]


class Deployment:
    def __init__(self, services, logs, web_port, smtp_port):
        self.database_url = services.create_database()
        self.url = f"http://127.0.0.1:{web_port}"
        self.inbox = Inbox()
        self.logs = logs
        self.processes = {}
        self._driver_url = make_url(self.database_url).set(drivername="postgresql+psycopg")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("OUTBOX_")} | {
            "OUTBOX_DATABASE_URL": self.database_url,
            "OUTBOX_BOOTSTRAP_SERVERS": services.bootstrap_servers,
            "OUTBOX_KAFKA": '{"session.timeout.ms": 3000, "heartbeat.interval.ms": 500}',
            "SHOP_SMTP_PORT": str(smtp_port),
        }
        self._commands = {
            "relay": ["outbox", "relay"],
            "consumer": ["outbox", "consume", "shop:consumer"],
            "web": ["flask", "--app", "shop", "run", "--port", str(web_port)],
        }

    def install(self):
        self.run("alembic", "upgrade", "head")
        self.run("flask", "--app", "shop", "seed", str(SAMPLES))
        self.sql(GATES)
        for name in self._commands:
            self.start(name)
        wait_until(self._serving)

    def run(self, *command):
        done = subprocess.run(
            [sys.executable, "-m", *command], env=self._environment, cwd=SHOP, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name):
        with (self.logs / f"{name}.log").open("a") as log:
            command = [sys.executable, "-m", *self._commands[name]]
            self.processes[name] = subprocess.Popen(command, env=self._environment, cwd=SHOP, stdout=log, stderr=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    @contextmanager
    def stopped(self, name):
        self.processes[name].terminate()
        self.processes[name].wait()
        try:
            yield
        finally:
            self.start(name)

    def close(self):
        for name in self.processes:
            self.kill(name)

    def sql(self, statement, *parameters):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def count(self, rows, *parameters):
        return self.sql(f"SELECT count(*) FROM {rows}", *parameters)[0][0]

    @contextmanager
    def holding(self, statement):
        """Keep a statement's locks. Yields a function that counts the transactions that wait for them."""
        with psycopg.connect(self.database_url) as connection:
            connection.execute(statement)
            yield lambda: self.sql(WAITING, connection.info.backend_pid)[0][0]

    def gate(self, number):
        return self.holding(f"SELECT pg_advisory_xact_lock({number})")

    @contextmanager
    def failing_midway(self):
        self.sql(f"ALTER TABLE report_pages ADD CONSTRAINT broken CHECK (NOT starts_with(csv, '{MIDWAY},')) NOT VALID")
        try:
            yield
        finally:
            self.sql("ALTER TABLE report_pages DROP CONSTRAINT broken")

    def outcome(self, report):
        """Of the current chunk of the report at that address."""
        ((event_id,),) = self.sql("SELECT event_id FROM reports WHERE id = %s", report.split("/")[-1])
        with create_engine(self._driver_url, poolclass=NullPool).connect() as connection:
            run = outbox.status(connection, event_id).consumers.get("shop")
        return run and run.outcome

    def assert_complete(self, report_csv):
        """Every order is there once, in order."""
        numbers = [(int(row["order"]),) for row in csv.DictReader(io.StringIO(report_csv))]
        assert numbers == self.sql("SELECT number FROM orders ORDER BY number")

    def _serving(self):
        assert self.processes["web"].poll() is None, (self.logs / "web.log").read_text()
        with suppress(requests.ConnectionError):
            return Visitor(self.url).get("/").ok


def inputs_of(response):
    fields = [dict(re.findall(r'(\w+)="([^"]*)"', tag)) for tag in re.findall("<input [^>]*>", response.text)]
    return {field["name"]: field["value"] for field in fields}


class Visitor(requests.Session):
    def __init__(self, url):
        super().__init__()
        self.url = url
        self.trust_env = False  # no proxy

    def request(self, method, path, **options):
        return super().request(method, self.url + path, **options | {"allow_redirects": method == "GET"})

    def form(self, path, **values):
        """The page's filled fields, and these."""
        return {name: value for name, value in inputs_of(self.get(path)).items() if value} | values

    def submit(self, path, form):
        """Return where the shop sends us next."""
        response = self.post(path, form)
        assert response.status_code == 303, response.text
        return response.headers["Location"]

    def order(self, email, item="Lamp", amount="19.90"):
        form = self.form("/", email=email, item=item, amount=amount)
        self.submit("/", form)
        return form["id"]

    def report(self, email):
        return self.submit("/reports", self.form("/reports", email=email, title="All orders"))

    def progress(self, report):
        return self.get(f"{report}/progress").json()
