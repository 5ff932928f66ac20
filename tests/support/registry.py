"""A stand-in for a schema registry on loopback: the three calls of Confluent's REST API that the codecs make."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.requests = [], {}, 0
        self.refused = set()  # subjects whose every schema is incompatible
        self.fault = None  # a status and a body, "hang", or "disconnect"
        self.closed = threading.Event()

    def answer(self, path, body):
        match path:
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["subjects", subject, "versions"] if subject in self.refused:
                return 409, {"error_code": 409, "message": "Schema being registered is incompatible"}
            case ["subjects", subject, "versions"]:
                for known in (self.schemas, self.subjects.setdefault(subject, [])):
                    known += [] if body in known else [body]
                return 200, {"id": self.schemas.index(body) + 1}
            case ["subjects", subject] if body in self.subjects.get(subject, ()):
                version = self.subjects[subject].index(body) + 1
                return 200, {"id": self.schemas.index(body) + 1, "subject": subject, "version": version, **body}
        return 404, {"error_code": 40403, "message": "Schema not found"}


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        if (fault := server.fault) == "hang":
            server.closed.wait(60)
        if isinstance(fault, str):
            return
        status, answer = fault or server.answer([unquote(it) for it in urlsplit(self.path).path.split("/")[1:]], body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closed.set()
            server.shutdown()
