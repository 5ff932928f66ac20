"""The alert rules, the Grafana dashboard and the runbook agree with each other, and with what the services export."""

import json
import re

import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

import outbox
from outbox.console.cli import app
from outbox.consumers import PermanentError
from outbox.relay import Relay
from tests.support.operating import Port, add_incident
from tests.support.prometheus import ALERTS, firing, promtool
from tests.support.running import ROOT, running
from tests.support.waiting import wait_until

RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
RULE_TESTS = ALERTS.with_name("alerts.test.yml")
PANELS = json.loads(ALERTS.with_name("grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
RUNBOOK = (ROOT / "docs" / "runbook.md").read_text()


def test_each_rule_fires_on_its_fault_and_not_on_a_healthy_outbox():
    result = promtool("test", "rules", RULE_TESTS)
    assert result.returncode == 0, result.stdout
    assert set(re.findall(r'alertname(?:="|: )(\w+)', RULE_TESTS.read_text())) == {rule["alert"] for rule in RULES}


def test_each_rule_links_to_its_own_section_of_the_runbook():
    sections = re.findall(r"^### (\w+)$", RUNBOOK, re.MULTILINE)
    assert sorted(sections) == sorted(rule["alert"] for rule in RULES)
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_the_runbook_names_only_commands_and_flags_that_exist():
    lines = re.findall(r"(?:`|^\$ )outbox ([^`\n]+)", RUNBOOK, re.MULTILINE)
    assert lines
    for line in lines:
        command, words = typer.main.get_command(app), line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert {word for word in words if word.startswith("--")} <= {o for it in command.params for o in it.opts}, line


def test_the_grafana_queries_parse(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    result = promtool("check", "rules", tmp_path / "queries.yml")
    assert f"SUCCESS: {len(QUERIES)} rules found" in result.stdout


def test_real_services_export_every_series_that_is_queried_and_fire_the_right_alerts(rig, engine):
    consumer = rig.consumer()

    @consumer.handler(rig.topic)
    def handle(event, session):
        if event.data == "poison":
            raise PermanentError("It cannot be read.")

    def record(data, signs):
        with engine.begin() as connection:
            outbox.record(connection, rig.topic, data)
        return wait_until(lambda: pages_with(signs))

    def pages_with(signs):
        pages = relay_port.scrape() + consumer_port.scrape()
        return all(re.search(sign, pages) for sign in signs) and pages

    with Port.reserved() as relay_port, Port.reserved() as consumer_port:
        settings = rig.settings.model_dump() | {"schedules": {"yearly": {"cron": "0 0 1 1 *", "topic": "years"}}}
        relay = Relay(relay_settings := outbox.configure(**settings | {"metrics_port": relay_port}))
        outbox.configure(**settings | {"metrics_port": consumer_port})
        with running(relay), running(consumer):
            signs = ['outcome="processed"} 1', "published_events_total{", "overdue{", "handler_slow{", "lag_seconds{"]
            healthy = record("fine", [*signs, r"(?s)(consumer_processes\{\S+ 1.*){2}"])
            poisoned = record("poison", ['outcome="dead"} 1', r"(?s)(consumer_dead_letters\{\S+ 1.*){2}"])
            add_incident(rig.sql, "removed", 100, 199, consumer=rig.name, topic=rig.topic)
            with_gap = wait_until(lambda: pages_with([r'(?s)(outbox_incidents\{[^}]*offsets="100-199".*){2}']))
        rig.sql("UPDATE outbox.positions SET (awaited, waiting_since, waiting_seen_at) = ('{1,9,2}', 'epoch', now())")
        with running(Relay(relay_settings)):
            with_wait = relay_port.scrape()

    families = [family for page in (with_gap, with_wait) for family in text_string_to_metric_families(page)]
    samples = [sample for family in families for sample in family.samples]
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        names = set(re.findall(r"outbox_\w+", query))
        assert names <= {sample.name for sample in samples}, query
        labels = [sample.labels for sample in samples if sample.name in names]
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert grouped <= {"outbox", *(name for each in labels for name in each)}, query
        outcomes = set(re.findall(r"\w+", " ".join(re.findall(r'outcome=~?"(.*?)"', query))))
        assert outcomes <= {each.get("outcome") for each in labels}, query

    assert firing(healthy, healthy) == set()
    assert firing(healthy, poisoned) == {"OutboxDeadLetters", "OutboxFailureRate"}
    assert firing(poisoned, with_gap) == {"OutboxDeadLetters", "OutboxIncident"}
    assert "OutboxPartitionAwaited" in firing(healthy, with_wait)
    assert firing(healthy, "") == {"OutboxExportersAbsent"}
