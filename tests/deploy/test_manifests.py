"""No engine or cluster runs the files in deploy/, so these tests keep them in step with the command."""

import tomllib

import pytest
import typer
import yaml

import outbox
from outbox.console.cli import app
from outbox.console.sandbox.containers import KAFKA_IMAGE, POSTGRES_IMAGE
from outbox.settings import Settings
from tests.support.running import ROOT

SERVICES = yaml.safe_load((ROOT / "deploy/compose.yml").read_text())["services"]
CONFIG, JOB, DEPLOYMENT = yaml.safe_load_all((ROOT / "deploy/kubernetes.yml").read_text())
(MIGRATION,), (SIDECAR,) = (
    JOB["spec"]["template"]["spec"]["containers"],
    DEPLOYMENT["spec"]["template"]["spec"]["initContainers"],
)


@pytest.mark.parametrize("container", [SERVICES["migrate"], SERVICES["relay"], MIGRATION, SIDECAR])
def test_each_container_uses_flags_and_variables_that_exist(container):
    name, *flags = container.get("command") or container["args"]
    typer.main.get_command(app).commands[name].make_context(name, flags)
    variables = set(container.get("environment") or [each["name"] for each in container["env"]])
    assert variables <= {f"OUTBOX_{setting.upper()}" for setting in Settings.model_fields} | {"PGPASSWORD"}


def test_the_sidecar_is_probed_for_liveness_alone_on_the_port_that_it_serves():
    settings = outbox.configure(**tomllib.loads(CONFIG["data"]["outbox.toml"]))
    assert [name for name in SIDECAR if name.endswith("Probe")] == ["livenessProbe"]
    assert SIDECAR["livenessProbe"]["httpGet"] == {"path": "/livez", "port": "metrics"}
    assert SIDECAR["ports"] == [{"name": "metrics", "containerPort": settings.metrics_port}]


def test_compose_runs_the_sandboxs_versions_and_publishes_on_loopback_only():
    assert (SERVICES["postgres"]["image"], SERVICES["kafka"]["image"]) == (POSTGRES_IMAGE, KAFKA_IMAGE)
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_image_is_given_every_package():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    folders = build["targets"]["wheel"]["only-include"]
    assert {f"!{folder}" for folder in folders} <= set((ROOT / ".dockerignore").read_text().splitlines())
