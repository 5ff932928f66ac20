"""TLS and SASL/SCRAM on a real broker, and what each service and command says when it is refused."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer

from outbox.errors import ConfigurationError
from outbox.kafka import clients
from outbox.monitoring import lag
from tests.outbox.kafka.hooks import SECRET
from tests.relay.ledger import warnings
from tests.support.running import outbox_command
from tests.support.secured import PASSWORD, logging_in
from tests.support.traffic import Traffic
from tests.support.waiting import wait_until

WRONG = "wrong-horse-battery"


@pytest.mark.parametrize("login", ["mutual", "scram"])
def test_events_flow_over_tls(settings, secured, login):
    traffic = Traffic(logging_in(settings, getattr(secured, login)), secured.topics)
    traffic.write(30)
    with traffic.served():
        traffic.check()


def test_events_wait_out_a_refused_password_and_flow_once_it_is_accepted(settings, secured, caplog):
    traffic = Traffic(logging_in(settings, secured.scram, {"sasl.username": "late"}), secured.topics)
    traffic.write(30)
    with traffic.served():
        wait_until(lambda: "refuses the login" in caplog.text and traffic.ledger.stuck())
        assert (traffic.ledger.count("pending"), traffic.ledger.count("held")) == (30, 0)
        secured.set_password("late", PASSWORD)
        traffic.check()
    assert sum("refuses the login" in line for line in warnings(caplog)) <= 2  # once a minute
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("fault", ["password", "certificate", "hook"])
def test_each_service_and_command_names_the_cause_and_the_fix_and_no_secret(settings, secured, spawn, fault):
    refused, advice = {
        "password": (
            logging_in(settings, secured.scram, {"sasl.password": WRONG}),
            r"refuses the login.*Correct sasl.username, sasl.password",
        ),
        "certificate": (
            logging_in(settings, secured.scram, {"ssl.ca.location": secured.stranger}),
            r"certificate (is not trusted|verify failed).*(Set|Check) ssl.ca.location",
        ),
        "hook": (
            logging_in(settings, secured.oauth, kafka_oauth="tests.outbox.kafka.hooks:broken"),
            r"kafka_oauth hook raised PermissionError at hooks.py:\d+.*Call it yourself",
        ),
    }[fault]
    variables = {"OUTBOX_KAFKA": json.dumps(refused.kafka), "OUTBOX_KAFKA_OAUTH": refused.kafka_oauth or ""}

    def advises(output):
        assert not re.search(f"{WRONG}|{PASSWORD}|{SECRET}|Traceback", output)
        return re.search(advice, " ".join(output.split()))

    commands = (["relay"], ["consume", "tests.outbox.kafka.hooks:consumer"])
    services = [spawn(*command, settings=refused, **variables) for command in commands]
    wait_until(lambda: all(advises(service.log) for service in services))
    status, doctor = (outbox_command(refused, command, **variables) for command in ("status", "doctor"))
    assert advises(status.stdout), status.stdout
    assert advises(doctor.stdout), doctor.stdout
    assert doctor.returncode == 1
    for service in services:
        assert service.poll() is None
        assert len(service.log.splitlines()) < 12


def test_each_other_mistake_in_a_login_is_named(settings, secured):
    plain = secured.cluster.bootstrap_servers
    mistakes = {
        "wants one.*ssl.key.location": logging_in(
            settings, secured.mutual, {"ssl.certificate.location": None, "ssl.key.location": None}
        ),
        "sasl.mechanism in .kafka. to one of SCRAM-SHA-512": logging_in(
            settings, secured.scram, {"sasl.mechanism": "PLAIN"}
        ),
        "hangs up on TLS.*security.protocol": logging_in(settings, secured.scram, bootstrap_servers=plain),
        "no SASL.*security.protocol": logging_in(
            settings, secured.scram, {"security.protocol": "SASL_PLAINTEXT"}, bootstrap_servers=plain
        ),
        "refuses the OAuth token.*kafka_oauth": logging_in(
            settings, secured.oauth, kafka_oauth=lambda: ("forged", time.time() + 600)
        ),
    }
    with ThreadPoolExecutor(len(mistakes)) as pool:
        for advice, reason in zip(mistakes, pool.map(lag.unreachable, mistakes.values()), strict=True):
            assert re.search(advice, reason)


def test_a_missing_certificate_file_is_named(settings, secured, tmp_path):
    lost = logging_in(settings, secured.scram, {"ssl.ca.location": str(tmp_path / "lost.pem")})
    with pytest.raises(ConfigurationError, match=r"Set ssl.ca.location in \[kafka\] to a file"):
        clients.offset_reader(lost, "any")


def test_a_refused_client_does_not_hammer_the_broker(settings, secured, caplog):
    """A slow machine only makes the tries fewer, so this bound cannot fail by chance."""
    caplog.set_level("DEBUG", "outbox.kafka")
    untrusting = logging_in(settings, secured.scram, {"ssl.ca.location": secured.stranger, "debug": "broker"})
    started = time.monotonic()
    client = clients.client(Consumer, untrusting, defaults={}, fixed={"group.id": "any"})
    client.subscribe(["any"])
    wait_until(lambda: client.poll(0) or caplog.text.count("Connecting to") >= 10)
    client.close()
    assert caplog.text.count("Connecting to") <= 2 + 4 * (time.monotonic() - started)
