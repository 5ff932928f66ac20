"""Where settings come from, and what a mistake in them is told."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from sqlalchemy import make_url

import outbox
from outbox import ConfigurationError
from outbox.settings import current, for_recording

PASSWORD = "hush-hush"
FILE = Path("outbox.toml")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "outbox", *arguments], capture_output=True, text=True, timeout=120)


def test_recording_needs_no_setting_and_a_service_is_told_which_it_lacks():
    assert (current().schema, current().source, current().max_event_bytes) == ("outbox", "outbox", 1_048_588)
    with pytest.raises(ConfigurationError, match="Set OUTBOX_DATABASE_URL, or database_url in outbox"):
        current().require("database_url")


def test_arguments_override_variables_which_override_the_file(monkeypatch):
    FILE.write_text('schema = "file"\nsource = "file"\nbootstrap_servers = "file"')
    monkeypatch.setenv("OUTBOX_SCHEMA", "variable")
    monkeypatch.setenv("OUTBOX_SOURCE", "variable")
    monkeypatch.setenv("OUTBOX_BOOTSTRAP_SERVERS", "")
    settings = outbox.configure(schema="argument", source=None)
    assert (settings.schema, settings.source, settings.bootstrap_servers) == ("argument", "variable", "file")
    assert current() is settings


def test_a_flag_overrides_a_variable(monkeypatch):
    monkeypatch.setenv("OUTBOX_SCHEMA", "variable")
    assert 'CREATE SCHEMA "flag"' in command("migrate", "--sql", "--schema", "flag").stdout


def test_kafka_properties_merge_one_by_one_however_their_dots_are_written(monkeypatch):
    FILE.write_text('[kafka]\nlinger.ms = 1\n"batch.size" = 1\nclient.id = "file"')
    monkeypatch.setenv("OUTBOX_KAFKA", '{"linger.ms": 2, "batch": {"size": 2}}')
    assert outbox.configure(kafka={"batch.size": 3}).kafka == {"linger.ms": 2, "batch.size": 3, "client.id": "file"}


def test_a_named_file_replaces_the_default_one_and_must_exist(monkeypatch):
    for name in ("outbox", "variable", "argument"):
        Path(f"{name}.toml").write_text(f'schema = "{name}"')
    monkeypatch.setenv("OUTBOX_CONFIG", "variable.toml")
    assert outbox.configure().schema == "variable"
    assert outbox.configure(config="argument.toml").schema == "argument"
    with pytest.raises(ConfigurationError, match=r"Cannot read absent\.toml"):
        outbox.configure(config="absent.toml")


def test_a_file_is_read_as_windows_and_macos_write_it():
    FILE.write_bytes('\ufeffschema = "Cafe\u0301"\r\nbootstrap_servers = ["a:1", "b:2"]\r\n'.encode())
    assert (current().schema, current().bootstrap_servers) == ("Caf\u00e9", "a:1,b:2")


def test_an_engines_url_can_be_given_as_it_is():
    url = f"postgresql+asyncpg://app:{PASSWORD}@db/shop"
    assert outbox.configure(database_url=make_url(url)).database_url == url


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'databse_url = "x"', "Unknown setting 'databse_url'. Did you mean database_url?"),
        (b'bootstrap-servers = "x"', "Did you mean bootstrap_servers?"),
        (b'SCHEMA = "x"', "Did you mean schema?"),
        (b'[outbox]\nschema = "x"', "Unknown setting 'outbox'. Known: database_url, "),
        (b'_env_prefix = "x"', "Unknown setting '_env_prefix'"),
        (b"schema = 'a\"b'", "Setting schema: use at most 63 bytes"),
        (b'schema = "%s"' % (b"x" * 64), "Setting schema: use at most 63 bytes"),
        (b'source = "my shop"', "Setting source: use a URI reference"),
        (b"max_event_bytes = 0", "Setting max_event_bytes: Input should be greater than 0"),
        (b'ignore_id_header = "a b"', "Setting ignore_id_header: give topics' names, separated by commas"),
        (b"lease_seconds = nan", "Setting lease_seconds"),
        (b"\nschema = outbox", "outbox.toml is not valid TOML: Invalid value (at line 2"),
        ('# it\u2019s ours\nschema =\xa0"x"'.encode(), "Line 2 has a no-break space"),
        ("schema = \u201cx\u201d".encode(), "Line 1 has a left double quotation mark"),
        ('schema = "x"'.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(content, message):
    FILE.write_bytes(content)
    with pytest.raises(ConfigurationError) as refused:
        current()
    assert message in str(refused.value)


SERVICES_MISTAKES = [
    ("lease_seconds = 0", {}, "Setting lease_seconds"),
    ("keep_sent = 7", {}, "Setting keep_sent"),
    ("databse_url = 'x'", {}, "Did you mean database_url"),
    ("[relay]\nthreads = 1", {}, "Unknown setting 'relay'"),
    ("", {"OUTBOX_METRICS_PORT": "http"}, "Setting metrics_port"),
    ("", {"OUTBOX_KAFKA": "linger.ms=5"}, "OUTBOX_KAFKA takes a JSON object"),
    ("", {"OUTBOX_SCHEDULES": "[]"}, "OUTBOX_SCHEDULES takes a JSON object"),
]


@pytest.mark.parametrize("is_configured", [False, True], ids=["first use", "configure"])
def test_a_mistake_in_a_services_setting_fails_no_transaction(settings, engine, monkeypatch, is_configured):
    for content, variables, message in SERVICES_MISTAKES:
        with monkeypatch.context() as patch, engine.begin() as connection:
            FILE.write_text(content)
            patch.setattr("outbox.settings._current", None)
            for name, value in variables.items():
                patch.setenv(name, value)
            if is_configured:
                outbox.configure(source="/shop", kafka={"linger.ms": 1})
            event_id = outbox.record(connection, "orders", 1)
            assert outbox.status(connection, event_id).topic == "orders"
            assert outbox.cancel(connection, event_id)
            with pytest.raises(ConfigurationError, match=message):
                current()


@pytest.mark.parametrize(
    "content", ["source = 'a b'", "max_event_bytes = 0", "shema = 'x'", "OUTBOX_SOURCE = 'x'", "[outbox]\nschema = 'x'"]
)
def test_recording_does_not_fall_back_on_a_default_for_a_setting_of_its_own(content):
    FILE.write_text(content)
    with pytest.raises(ConfigurationError):
        for_recording()


def test_a_wrong_setting_is_never_read_as_its_default_and_stops_a_service_at_once():
    FILE.write_text("keep_processed = 'forevr'")
    with pytest.raises(ConfigurationError, match="Setting keep_processed"):
        _ = outbox.configure().keep_processed
    done = command("relay")
    assert (done.returncode, done.stderr.count("Setting keep_processed")) == (1, 1)


def test_the_variables_of_kubernetes_services_are_not_settings(monkeypatch, caplog):
    FILE.write_text("metrics_port = 9000")
    links = {"PORT": "tcp://127.0.0.1:80", "SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "80", "PORT_80_TCP_PORT": "80"}
    for service in ("METRICS", "DASHBOARD", "DATABASE", "KAFKA", "BOOTSTRAP_SERVERS"):
        for name, value in links.items():
            monkeypatch.setenv(f"OUTBOX_{service}_{name}", value)
    assert (current().metrics_port, caplog.messages) == (9000, [])
    monkeypatch.setenv("OUTBOX_METRICS_PORT", "9001")
    assert outbox.configure().metrics_port == 9001


@pytest.mark.parametrize(("content", "variable"), [('["a", "b.c"]', ""), ('"a, b.c"', ""), ('"z"', "a,b.c,")])
def test_topics_are_a_list_or_separated_by_commas(monkeypatch, content, variable):
    FILE.write_text(f"ignore_id_header = {content}")
    monkeypatch.setenv("OUTBOX_IGNORE_ID_HEADER", variable)
    assert current().ignore_id_header == ["a", "b.c"]


def test_a_misspelt_argument_is_refused():
    with pytest.raises(ConfigurationError, match="Did you mean schema"):
        outbox.configure(shema="x")


def test_a_misspelt_variable_is_reported_and_other_peoples_are_not(monkeypatch, caplog):
    for name in ("SCHEME", "SCHEMA", "PORT", "SERVICE_HOST", "SERVICE_PORT"):
        monkeypatch.setenv(f"OUTBOX_{name}", PASSWORD)
    outbox.configure()
    assert caplog.messages == ["OUTBOX_SCHEME is not a setting, and is ignored. Did you mean OUTBOX_SCHEMA?"]


@pytest.mark.parametrize(
    ("content", "variable"),
    [
        (f'databse_url = "{PASSWORD}"', ""),
        (f'database_url = ["{PASSWORD}"]', ""),
        (f'database_url = "{PASSWORD}', ""),
        (f'kafka = "sasl.password={PASSWORD}"', ""),
        ("", f"sasl.password={PASSWORD}"),
        ("", f'["{PASSWORD}"]'),
    ],
)
def test_no_error_repeats_a_password(monkeypatch, content, variable):
    FILE.write_text(content)
    monkeypatch.setenv("OUTBOX_KAFKA", variable)
    with pytest.raises(ConfigurationError) as refused:
        current()
    assert PASSWORD not in "".join(traceback.format_exception(refused.value))


def test_printed_settings_show_no_password():
    settings = outbox.configure(database_url=f"postgresql://app:{PASSWORD}@db/shop", kafka={"sasl.password": PASSWORD})
    assert PASSWORD not in f"{settings} {settings!r}"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("postgresql://outbox:{password}@{address}/postgres", "password authentication failed"),
        ("postgresql://outbox:%zz{password}@{address}/postgres", "percent-encoded"),
    ],
    ids=["wrong", "unescaped"],
)
def test_migrate_reports_a_bad_login_in_one_line_without_the_password(services, url, reason):
    server = make_url(services.database_url)
    done = command("migrate", "--database-url", url.format(password=PASSWORD, address=f"{server.host}:{server.port}"))
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert reason in line
    assert PASSWORD not in line
