"""A stock Firefox, headless, driven over its own Marionette protocol. Playwright needs a build of its own."""

import json
import socket
from contextlib import closing, contextmanager

from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.process import Process, Workspace
from outbox.console.sandbox.service import wait_until_ready
from tests.support.waiting import wait_until

TAB = "\ue004"


@contextmanager
def firefox(program):
    with reserved_port() as port, closing(Workspace("firefox")) as workspace:
        # With no window manager its window never has the focus, unless it is told to act as if it had.
        preferences = {"marionette.port": port, "focusmanager.testmode": True}
        lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items()]
        (workspace.path / "user.js").write_text("".join(lines))
        command = [program, "--headless", "--marionette", "--profile", str(workspace.path)]
        browser = Process("Firefox", command, workspace)

        def connect():
            return socket.create_connection((HOST, port), timeout=120)

        try:
            browser.start()
            wait_until_ready(lambda: connect().close(), OSError, check=browser.check, failure=browser.failure)
            with connect() as connection, connection.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            browser.stop()


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()  # its greeting
        self.send("NewSession", timeouts={"implicit": 60_000})

    def send(self, command, **parameters):
        body = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(body), body))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def goto(self, url):
        self.send("Navigate", url=url)

    def click(self, selector):
        self.send("ElementClick", id=self._find(selector))

    def type(self, selector, text):
        self.send("ElementSendKeys", id=self._find(selector), text=text)

    def evaluate(self, expression):
        return self.send("ExecuteScript", script=f"return (\n{expression}\n)", args=[], sandbox=None)

    def wait_for_text(self, selector, text):
        found = f"document.querySelector({json.dumps(selector)})?.textContent"
        wait_until(lambda: text in (self.evaluate(found) or ""), what=f"{text!r} in {selector}")

    def _find(self, selector):
        [element] = self.send("FindElement", using="css selector", value=selector).values()
        return element

    def _receive(self):
        """A message is its length, a colon and JSON."""
        length = b""
        while (byte := self._stream.read(1)) not in (b":", b""):
            length += byte
        return json.loads(self._stream.read(int(length)))
