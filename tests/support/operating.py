"""Look at a running outbox as an operator and Prometheus do."""

import json
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.monitoring.collector import take_snapshot
from tests.support.running import outbox_command
from tests.support.sent import editing_sent
from tests.support.waiting import wait_until


class Port(int):
    @classmethod
    @contextmanager
    def reserved(cls):
        with reserved_port() as number:
            yield cls(number)

    def get(self, path):
        """None while nothing listens."""
        try:
            return httpx.get(f"http://{HOST}:{self}{path}", timeout=30, trust_env=False)
        except httpx.ConnectError:
            return None

    def probe(self, path):
        return (response := self.get(path)) and response.status_code

    def scrape(self):
        return wait_until(lambda: self.get("/metrics")).text

    def metric(self, name, **labels):
        return value(self.scrape(), name, **labels)


def value(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return next((each.value for each in samples if each.name == name and labels.items() <= each.labels.items()), None)


def status(settings, *arguments):
    ended = outbox_command(settings, "status", "--json", *arguments)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def consumer_snapshot(rig):
    return next((each for each in take_snapshot(rig.settings).consumers if each.name == rig.name), None)


def age(sql, table, column, interval, where="true"):
    """Make rows as old as if the time had passed."""
    change = f"SET {column} = {column} - interval '{interval}' WHERE {where}"
    sql(editing_sent(f"UPDATE sent {change}") if table == "sent" else f"UPDATE outbox.{table} {change}")
