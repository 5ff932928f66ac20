"""The throwaway services start, say what they are, and leave nothing behind."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from confluent_kafka import Producer
from tenacity import retry, stop_after_delay, wait_fixed

from outbox.console.sandbox import KafkaUnavailableError, LocalPostgres, sandbox
from outbox.console.sandbox.jars import find_java, kafka_classpath
from outbox.console.sandbox.ports import HOST
from outbox.console.sandbox.postgres import find_bin_dir
from outbox.errors import OutboxError

COMMAND = [sys.executable, "-c", "from outbox.console.cli import main; main()", "sandbox", "--json"]


@pytest.fixture(autouse=True)
def no_docker(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


@pytest.fixture
def kafka_jars():
    try:
        find_java()
        kafka_classpath()
    except KafkaUnavailableError as reason:
        if os.environ.get("SANDBOX_REAL_BROKER") == "1":
            raise
        pytest.skip(f"needs a real broker: {reason}")


@pytest.fixture
def no_java(monkeypatch, tmp_path):
    (tmp_path / "initdb").symlink_to(find_bin_dir() / "initdb")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SANDBOX_REAL_BROKER", raising=False)


@pytest.fixture
def data_root():
    # Not tmp_path: under root, PostgreSQL runs as another user, who cannot enter it.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o711)
        yield Path(folder)


@pytest.fixture
def run_command(data_root):
    def run():
        env = {**os.environ, "TMPDIR": str(data_root)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = stack.enter_context(subprocess.Popen(COMMAND, env=env, text=True, **pipes))
        stack.callback(command.terminate)
        line = command.stdout.readline()
        assert line, command.stderr.read()
        return command, json.loads(line)

    with ExitStack() as stack:
        yield run


def assert_usable(ready):
    with psycopg.connect(ready["database_url"], autocommit=True) as connection:
        connection.execute("CREATE DATABASE shop")
    errors = []
    producer = Producer({"bootstrap.servers": ready["bootstrap_servers"]})
    producer.produce("new-topic", b"hello", on_delivery=lambda error, _: errors.append(error))
    producer.flush(30)
    producer.close()
    assert errors == [None]


def assert_gone(ready, data_root):
    assert list(data_root.iterdir()) == []
    for address in (ready["database_url"].removesuffix("/postgres"), ready["bootstrap_servers"]):
        # With SO_REUSEADDR, binding fails only while something still listens.
        socket.create_server((HOST, int(address.rpartition(":")[2]))).close()


@pytest.mark.usefixtures("kafka_jars")
def test_the_command_serves_until_sigterm_and_then_cleans_up(run_command, data_root):
    command, ready = run_command()
    assert ready.keys() == {"database_url", "bootstrap_servers", "broker"}
    assert ready["broker"] == "kafka"
    assert_usable(ready)

    command.terminate()

    assert command.wait(60) == 0
    assert command.stdout.read() == ""
    assert_gone(ready, data_root)


def test_nothing_outlives_an_owner_killed_with_sigkill(run_command, data_root):
    command, ready = run_command()

    command.kill()

    retry(stop=stop_after_delay(30), wait=wait_fixed(0.1), reraise=True)(assert_gone)(ready, data_root)


@pytest.mark.usefixtures("no_java")
def test_the_mock_broker_is_announced(run_command):
    command, ready = run_command()
    assert ready["broker"] == "mock"
    assert_usable(ready)

    command.send_signal(signal.SIGHUP)

    assert command.wait(60) == 0
    assert "mock broker, not real Kafka" in command.stderr.read()


@pytest.mark.usefixtures("no_java")
def test_the_command_fails_when_a_server_dies(run_command, data_root):
    command, ready = run_command()
    (pid_file,) = data_root.glob("*/data/postmaster.pid")

    os.kill(int(pid_file.read_text().split()[0]), signal.SIGQUIT)

    assert command.wait(60) != 0
    assert "PostgreSQL has exited" in command.stderr.read()
    assert_gone(ready, data_root)


@pytest.mark.usefixtures("no_java")
@pytest.mark.parametrize(("argument", "variable"), [(True, "0"), (False, "1")])
def test_the_mock_is_refused_on_request(monkeypatch, argument, variable):
    monkeypatch.setenv("SANDBOX_REAL_BROKER", variable)
    with pytest.raises(OutboxError, match="Java 17"), sandbox(real_broker=argument):
        pass


def test_postgres_comes_back_from_a_crash_with_its_data():
    with LocalPostgres() as postgres:
        url = postgres.create_database()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE logged AS SELECT 1; CREATE UNLOGGED TABLE unlogged AS SELECT 1")

        postgres.stop(kill=True)
        postgres.start()

        with psycopg.connect(url) as connection:
            assert connection.execute("TABLE logged").fetchall() == [(1,)]
            # Crash recovery empties unlogged tables, and a clean restart does not.
            assert connection.execute("TABLE unlogged").fetchall() == []


def test_a_failed_start_shows_the_log():
    with pytest.raises(OutboxError, match="no_such_setting"), LocalPostgres({"no_such_setting": "1"}):
        pass
