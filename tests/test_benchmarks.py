"""The benchmarks run only by hand, so nothing else would notice that a change has broken their imports or checks."""

import subprocess
import sys

import pytest
from confluent_kafka import Producer

from benchmarks.arrivals import Arrivals
from benchmarks.events import Load, payload
from benchmarks.stage import VoidRun
from tests.support.running import ROOT
from tests.support.waiting import wait_until


def test_the_benchmarks_load_and_list_their_cases():
    shown = subprocess.check_output([sys.executable, "-m", "benchmarks", "--help"], cwd=ROOT, text=True, timeout=60)
    assert "drain_hot_key" in shown


def test_only_committed_messages_count_as_arrivals(kafka):
    arrivals = Arrivals(kafka.bootstrap_servers, Load(3))
    producer = Producer({"bootstrap.servers": kafka.bootstrap_servers, "transactional.id": arrivals.topics[0]})
    producer.init_transactions(60)
    commit, abort = producer.commit_transaction, producer.abort_transaction
    for number, end in enumerate([commit, abort, commit]):
        producer.begin_transaction()
        producer.produce(arrivals.topics[0], payload(number), "key", headers={"name": "value"})
        producer.flush(60)
        end(60)
    wait_until(lambda: arrivals.count() == 6)  # each message has a marker
    span = arrivals.read()
    assert (span.count, span.headers) == (2, {("name", 5)})
    with pytest.raises(VoidRun, match="1 events did not arrive"):
        arrivals.require_all()
