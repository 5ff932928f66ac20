"""The `kafka_oauth` hook, against a broker that checks each token's expiry and drops a connection that outlives it."""

import json
import threading
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

import outbox
from outbox.errors import ConfigurationError
from outbox.kafka import clients, oauth
from outbox.monitoring import lag
from tests.outbox.kafka.hooks import SECRET
from tests.relay.ledger import changed
from tests.support.running import outbox_command
from tests.support.secured import logging_in, unsigned_token
from tests.support.traffic import Traffic
from tests.support.waiting import wait_until


class Provider:
    def __init__(self, seconds):
        self.seconds, self.down, self.expiries = seconds, False, []

    def __call__(self):
        if self.down:
            raise ConnectionError(f"No answer for {SECRET}")
        token, expiry = unsigned_token(self.seconds)
        self.expiries.append(expiry)
        return token, expiry


def answers(client):
    try:
        return bool(client.list_topics(timeout=2).brokers)
    except KafkaException:
        return False


@pytest.mark.long
def test_events_flow_through_renewals_and_outages_of_the_provider(settings, secured, caplog):
    provider = Provider(seconds=5)
    provider.down = True
    traffic = Traffic(logging_in(settings, secured.oauth, kafka_oauth=provider), secured.topics)
    with traffic.served():
        with traffic.writing():
            wait_until(lambda: "hook raised ConnectionError" in caplog.text and traffic.ledger.leader())
            assert traffic.ledger.count("sent") == 0
            provider.down = False
            traffic.wait_for_flow()
            wait_until(lambda: time.time() > provider.expiries[0])
            traffic.wait_for_flow()
            provider.down = True
            wait_until(lambda: time.time() > provider.expiries[-1] and traffic.ledger.stuck())
            provider.down, provider.seconds = False, 600
            traffic.wait_for_flow()
        traffic.check()
    assert SECRET not in caplog.text


def test_clients_that_never_poll_get_new_tokens_too(settings, secured):
    provider = Provider(seconds=4)
    ours = logging_in(settings, secured.oauth, kafka_oauth=provider)
    admin = clients.client(AdminClient, ours, defaults={}, fixed={})
    with closing(clients.offset_reader(ours, "any")) as offset_reader:
        provider.seconds, last = 600, provider.expiries[-1]
        wait_until(lambda: time.time() > last + 1)
        wait_until(lambda: answers(admin) and answers(offset_reader))
        asked = len(provider.expiries)
        assert lag.unreachable(ours) is None
        assert len(provider.expiries) == asked, "a new client shares the token that the process has"


@pytest.mark.long
def test_the_commands_use_the_hook_that_outbox_toml_names(settings, secured, tmp_path):
    login, config = secured.oauth, tmp_path / "outbox.toml"
    trust = json.dumps(login["kafka"]["ssl.ca.location"])
    config.write_text(f'kafka_oauth = "tests.outbox.kafka.hooks:token"\n[kafka]\n"ssl.ca.location" = {trust}\n')
    ours = changed(settings, bootstrap_servers=login["bootstrap_servers"])
    Traffic(ours, secured.topics).write(5)

    def run(*arguments):
        return outbox_command(ours, *arguments, OUTBOX_CONFIG=str(config))

    assert run("relay", "--once").stdout == "Published 5 events.\n"
    assert json.loads(run("status", "--json").stdout)["kafka_error"] is None
    assert "The cluster answers" in run("doctor").stdout
    audit = run("audit")
    assert audit.returncode == 0, audit.stdout + audit.stderr


def test_a_principal_and_extensions_are_accepted(settings, secured):
    ours = logging_in(settings, secured.oauth, kafka_oauth=lambda: (*unsigned_token(), "me", {"logicalCluster": "a"}))
    with closing(clients.offset_reader(ours, "any")) as offset_reader:
        wait_until(lambda: answers(offset_reader))


@pytest.mark.parametrize(
    ("answer", "mistake"),
    [
        (SECRET, "a str that is not a pair"),
        (None, "a NoneType that is not a pair"),
        ((SECRET.encode(), 4e9), "a token that is not text"),
        ((f"{SECRET}\n", 4e9), "white space"),
        ((SECRET, 3600), "an expiry that has passed"),
        ((SECRET, 4e12), "an expiry in milliseconds"),
        ((SECRET, datetime(2100, 1, 1, tzinfo=UTC)), "an expiry that is not a number"),
        ((SECRET, 4e9, {"a": "b"}), "a third item"),
        ((SECRET, 4e9, "me", {"no good": SECRET}), "a SASL extension"),
    ],
)
def test_a_wrong_answer_is_named_and_not_quoted(answer, mistake, caplog):
    tokens = oauth.Tokens(lambda: answer)
    assert SECRET not in tokens(None)[0]
    assert mistake in tokens.failure.cause
    assert SECRET not in caplog.text


def test_a_failing_hook_is_asked_seldom_and_the_last_token_serves_until_it_expires():
    calls, now = [], time.time()

    def hook():
        calls.append(None)
        return ["first", now + 600] if len(calls) == 1 else 1 / 0

    tokens = oauth.Tokens(hook, now=lambda: now)
    tokens(None)
    now += 301  # half of its life has gone
    assert {tokens(None)[0] for _ in range(20)} == {"first"}
    assert len(calls) == 2


def test_a_hook_that_hangs_holds_no_client_and_its_late_answer_counts():
    released = threading.Event()
    tokens = oauth.Tokens(lambda: released.wait(60) and ("late", time.time() + 600), patience=0.05)
    assert tokens(None)[0] != "late"
    assert "timeout" in tokens.failure.fix
    released.set()
    wait_until(lambda: tokens(None)[0] == "late")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kafka_oauth": SECRET}, "give a function, or MODULE:NAME"),
        ({"kafka_oauth": "auth.py:token"}, "write shop.auth:token"),
        ({"kafka_oauth": 5}, "give a function"),
        ({"kafka_oauth": "no_such_module:token"}, "cannot be imported: No module named"),
        ({"kafka_oauth": "tests.outbox.kafka.hooks:tokn"}, "has no attribute 'tokn'"),
        ({"kafka_oauth": "tests.outbox.kafka.hooks:SECRET"}, "is not a function"),
        ({"kafka_oauth": unsigned_token, "kafka": {"sasl.mechanisms": "PLAIN"}}, "logs in another way"),
        ({"kafka_oauth": unsigned_token, "kafka": {"security.protocol": "SSL"}}, "logs in another way"),
        ({"kafka": {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}}, "Set kafka_oauth"),
        ({"kafka": {"oauth_cb": unsigned_token}}, "the hook is the kafka_oauth setting"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_fix(secured, given, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        clients.offset_reader(outbox.configure(bootstrap_servers=secured.oauth["bootstrap_servers"], **given), "any")
    assert SECRET not in str(refusal.value)
