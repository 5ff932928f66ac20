"""Run the doctor, and do what it says."""

import argparse
import json
import secrets
import shlex
from urllib.parse import quote

import psycopg
from sqlalchemy import make_url

from outbox.console.doctor.checks import examine
from tests.support.running import outbox_command

PASSWORD = "a-password-of-the-test"


def changed(settings, **values):
    return settings.model_copy(update=values)


def findings(settings, check, **options):
    return [finding for finding in examine(settings, **options) if finding.check == check]


def statuses(settings, check, **options):
    return [finding.status for finding in findings(settings, check, **options)]


def printed(settings, *arguments, **environment):
    """The exit status of `outbox doctor --json`, and each check's worst status."""
    result = outbox_command(settings, "doctor", "--json", *arguments, **environment)
    order = ["ok", "warning", "could-not-check", "failure"]
    found = sorted(json.loads(result.stdout), key=lambda finding: order.index(finding["status"]))
    return result.returncode, {finding["check"]: finding["status"] for finding in found}


def new_role(settings, sql, name=None):
    """A role with no privileges, and the settings that log in as it."""
    name = name or f"Role {secrets.token_hex(4)}"
    sql(f"CREATE ROLE {psycopg.sql.Identifier(name).as_string()} LOGIN PASSWORD '{PASSWORD}'")
    url = make_url(settings.database_url).set(username="-", password=PASSWORD).render_as_string(hide_password=False)
    return name, changed(settings, database_url=url.replace("//-:", f"//{quote(name, safe='')}:"))


def run_sql(finding, sql):
    assert finding.commands
    for command in finding.commands:
        sql(command)


def run_kafka(finding, topics):
    """Kafka's own scripts are not among the sandbox's jars, so this reads their arguments and asks the same."""
    parser = argparse.ArgumentParser()
    for flag in ("--bootstrap-server", "--topic", "--add-config", "--partitions", "--replication-factor"):
        parser.add_argument(flag)
    parser.add_argument("--config", action="append", type=lambda text: text.split("="))
    for flag in ("--create", "--alter"):
        parser.add_argument(flag, action="store_true")
    (command,) = finding.commands
    tool, *arguments = shlex.split(command)
    given = parser.parse_args(arguments)
    if (tool, given.create) == ("kafka-topics.sh", True):
        copies = int(given.replication_factor)
        topics.create(int(given.partitions), dict(given.config), name=given.topic, replication_factor=copies)
    else:
        assert (tool, given.alter) == ("kafka-configs.sh", True)
        topics.alter(given.topic, dict([given.add_config.split("=")]))
