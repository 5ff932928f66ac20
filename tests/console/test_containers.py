"""The sandbox where Docker answers. A stand-in engine forwards each container's port to a server of the test's."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest
from psycopg import sql

from outbox.console.sandbox.containers import KAFKA_IMAGE, POSTGRES_IMAGE
from outbox.console.sandbox.postgres import ROLE, LocalPostgres
from tests.support.proxy import HOST, Proxy

# In a process of its own, because testcontainers reads its settings and keeps its reaper once for each process.
PROGRAM = """
from outbox.console.sandbox import sandbox
with sandbox() as services:
    services.check()
    services.create_database()
    print(type(services.postgres).__name__, type(services.kafka).__name__)
"""


class Engine(ThreadingHTTPServer):
    def __init__(self, stack, kafka_port, missing_image):
        super().__init__((HOST, 0), Requests)
        self.stack, self.kafka_port, self.missing_image = stack, kafka_port, missing_image
        self.containers, self.names, self.removed = [], set(), set()
        self.reaper = stack.enter_context(socket.create_server((HOST, 0)))

    def create(self, name, container):
        if name in self.names:
            return 409, {"message": "Conflict. The container name is already in use."}
        self.names.update(filter(None, [name]))
        time.sleep(0.2)  # as a real engine does, which lets a second thread ask for the same container
        self.containers.append(container)
        return 201, {"Id": str(len(self.containers) - 1)}

    def start(self, container):
        target = self.kafka_port
        if container["Image"] == POSTGRES_IMAGE:
            server = self.stack.enter_context(LocalPostgres())
            password, target = dict(each.split("=") for each in container["Env"])["POSTGRES_PASSWORD"], server.port
            with psycopg.connect(server.url) as connection:
                connection.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(sql.Identifier(ROLE), password))
        if container["Image"] in (POSTGRES_IMAGE, KAFKA_IMAGE):
            [[binding]] = container["HostConfig"]["PortBindings"].values()
            assert binding["HostIp"] == HOST
            self.stack.enter_context(Proxy(target, port=int(binding["HostPort"])))

    def describe(self, number):
        ports = {"8080/tcp": [{"HostIp": HOST, "HostPort": str(self.reaper.getsockname()[1])}]}
        return {"Id": number, "State": {"Status": "running"}, "NetworkSettings": {"Ports": ports}, "Config": {}}


class Requests(BaseHTTPRequestHandler):
    def answer(self):
        engine, address = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 200, {"ApiVersion": "1.45", "Id": "image"}
        match self.command, re.sub(r"^/v[\d.]+", "", address.path).split("/")[1:]:
            case "GET", ["_ping"]:
                answer = "OK"
            case "POST", ["containers", "create"]:
                status, answer = engine.create(parse_qs(address.query).get("name", [None])[0], json.loads(body))
            case "POST", ["containers", number, "start"]:
                engine.start(engine.containers[int(number)])
            case "GET", ["containers", number, "json"]:
                answer = engine.describe(number)
            case "DELETE", ["containers", number]:
                engine.removed.add(engine.containers[int(number)]["Image"])
            case _, ["images", *_] if engine.missing_image and engine.missing_image.split(":")[0] in self.path:
                status, answer = 404, {"message": "pull access denied"}
        text = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_DELETE = answer


@pytest.mark.parametrize(
    ("missing_image", "postgres"), [(None, "ContainerPostgres"), (POSTGRES_IMAGE, "LocalPostgres")]
)
def test_the_containers_start_and_a_local_server_replaces_one_that_cannot(kafka, missing_image, postgres):
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(stack, int(kafka.bootstrap_servers.rpartition(":")[2]), missing_image))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        stack.callback(engine.shutdown)
        ours = {"DOCKER_HOST": f"tcp://{HOST}:{engine.server_port}", "SANDBOX_DOCKER": "1", "SANDBOX_POSTGRES_BIN": ""}
        ours |= {"TESTCONTAINERS_HOST_OVERRIDE": HOST, "TESTCONTAINERS_CONNECTION_MODE": "docker_host"}
        command = [sys.executable, "-c", PROGRAM]
        ended = subprocess.run(command, env=os.environ | ours, capture_output=True, text=True, timeout=120)
    assert ended.stdout.split() == [postgres, "ContainerKafka"], ended.stderr
    assert ("a local server takes its place" in ended.stderr) == bool(missing_image)
    assert engine.removed == {each["Image"] for each in engine.containers}
