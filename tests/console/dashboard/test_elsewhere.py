"""The pages behind a real reverse proxy, and in a second browser."""

import shutil
import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import outbox
from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.process import Process, Workspace
from outbox.console.sandbox.service import wait_until_ready
from outbox.consumers import dead_letters
from tests.console.dashboard.dashboard import EAGER, PAGES, PREFIX, TOKEN, mounted, serving
from tests.console.dashboard.test_browser import LEGIBILITY, tick_cancel_and_replay
from tests.support.firefox import TAB, firefox

pytestmark = pytest.mark.long

# The location is that of docs/dashboard.md.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen {host}:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        location / {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_set_header X-Forwarded-For $remote_addr;
        }}
    }}
}}"""


def installed(*names):
    found = (shutil.which(name, path=path) for name in names for path in (None, "/usr/sbin"))
    return next(filter(None, found), None) or pytest.skip(f"run scripts/install-system-packages {names[0]}")


@contextmanager
def nginx(url):
    """Yield the address of the same pages over TLS."""
    program = installed("nginx")
    with reserved_port() as port, closing(Workspace("nginx")) as workspace:
        certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
        subprocess.run(certify.split(), cwd=workspace.path, check=True, capture_output=True)
        configuration = NGINX.format(host=HOST, port=port, upstream=url.removesuffix(PREFIX))
        (workspace.path / "nginx.conf").write_text(configuration)
        server = Process("nginx", [program, "-e", "stderr", "-p", str(workspace.path), "-c", "nginx.conf"], workspace)
        address = f"https://{HOST}:{port}{PREFIX}"
        try:
            server.start()
            wait_until_ready(lambda: get(address), httpx.TransportError, check=server.check, failure=server.failure)
            yield address
        finally:
            server.stop()


def get(url):
    return httpx.get(f"{url}/", verify=False, trust_env=False, timeout=60)


def test_behind_nginx_with_tls_and_a_prefix_it_needs_a_token_and_everything_works(settings, failures):
    for key in "abcd":
        failures.add(key)
    with serving(mounted(settings)) as direct, nginx(direct) as url:
        assert get(url).status_code == 403
    with sync_playwright() as playwright, serving(mounted(settings, TOKEN, replace(EAGER, page_rows=2))) as direct:
        browser = playwright.chromium.launch(executable_path=installed("chromium", "chromium-browser", "google-chrome"))
        page = browser.new_page(ignore_https_errors=True)
        with nginx(direct) as url:
            tick_cancel_and_replay(page, url)
            assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
            assert page.goto(f"{url}/events?q={'x' * 200}").ok
            page.goto(f"{url}/dead")
            failures.add("e")
            expect(page.locator("#causes h2")).to_contain_text("3 dead letters")
        expect(page.locator("#stale")).to_contain_text("does not answer")


def test_ticks_places_focus_and_legibility_hold_in_firefox(settings, engine, failures):
    def record(count):
        with engine.begin() as connection:
            outbox.record_many(connection, [outbox.Message("orders", {}, key=n) for n in range(count)])

    ids = [failures.add(key) for key in "abcd"]
    record(50)
    with firefox(installed("firefox", "firefox-esr")) as page:
        page.send("SetWindowRect", width=1280, height=800)
        with serving(mounted(settings, TOKEN, replace(EAGER, page_rows=2))) as url:
            page.goto(f"{url}/dead?topic=orders")
            page.type("[name=token]", TOKEN)
            page.click("button")
            page.click("[name=tick]")
            page.click("#next-page")
            page.wait_for_text("#ticked", "1 ticked, 1 not on this page")
            page.click("tr:last-child [name=tick]")
            page.click("#ticks [formaction]")
            page.wait_for_text("h1", "Discard 2 dead letters?")
            page.click(".dialog a")
            page.wait_for_text("#ticked", "2 ticked, 1 not on this page")
            page.click("#ticks button:not([formaction], [type=reset])")
            page.click(".dialog button")
            page.wait_for_text("#actions", "2 of 2 replayed")
            assert [letter.key for letter in dead_letters.find()] == ["b", "c"]

        with serving(mounted(settings, TOKEN, EAGER)) as url:
            for path in PAGES:
                page.goto(url + path)
                assert page.evaluate(f"({LEGIBILITY})()") == [], path

            page.goto(f"{url}/events")
            page.evaluate("scrollTo(0, 600)")
            page.wait_for_text("#updates", "In use, as of")
            record(10)
            page.wait_for_text("#events time", "UTC")  # several updates have gone by
            assert page.evaluate("scrollY") == 600

            page.goto(f"{url}/keys")
            page.type(f"#key-billing-{ids[2]} a", TAB)
            failures.add("c", None)  # the longest queue goes to the top
            page.wait_for_text("#keys tbody tr", ids[2][-12:])
            assert page.evaluate("document.activeElement.closest('tr').id") == f"key-billing-{ids[2]}"
        page.wait_for_text("#stale", "does not answer")
