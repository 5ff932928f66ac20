"""Who may see the pages, and which requests may act."""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import quote, unquote

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request

from outbox.errors import ConfigurationError

COOKIE = "outbox_dashboard"
SESSION_SECONDS = 12 * 3600
SHORTEST_TOKEN = 16
LARGEST_FORM = 256_000
READ_ONLY = "The dashboard is read-only. Set OUTBOX_DASHBOARD_TOKEN to replay, discard, pause and dismiss."

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


@dataclass(frozen=True)
class Session:
    id: str
    name: str  # whatever the operator typed, as the token is shared
    form_secret: str


class Authenticator:
    """Sessions are signed cookies, so they last across workers and restarts, and all end when the token changes."""

    def __init__(self, token: str, wall_clock: Callable[[], float] = time.time) -> None:
        self._now = wall_clock
        if len(token) < SHORTEST_TOKEN:
            raise ConfigurationError(
                f"dashboard_token is too short. Use {SHORTEST_TOKEN} or more random characters, such as the output of: "
                "python -c 'import secrets; print(secrets.token_urlsafe())'"
            )
        # Stretched, so that a stolen cookie is a slow way to guess the token.
        self._key = hashlib.pbkdf2_hmac("sha256", token.encode(errors="replace"), COOKIE.encode(), 100_000)
        self._token = self._sign("token", token)

    def is_token(self, given: str) -> bool:
        return _same(self._sign("token", given), self._token)

    def new_cookie(self, name: str) -> str:
        body = f"{secrets.token_hex(8)}:{int(self._now()) + SESSION_SECONDS}:{quote(name[:60], safe='')}"
        return f"{body}:{self._sign('session', body)}"

    def session(self, cookie: str) -> Session | None:
        body, _, signature = cookie.rpartition(":")
        if not _same(signature, self._sign("session", body)):
            return None
        number, expires, name = body.split(":")
        return Session(number, unquote(name), self._sign("form", body)) if int(expires) > self._now() else None

    def _sign(self, purpose: str, text: str) -> str:
        return hmac.new(self._key, f"{purpose}:{text}".encode(errors="replace"), "sha256").hexdigest()


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local(request: Request) -> bool:
    """The Host header counts too: another site can point its own name at 127.0.0.1, but cannot hide that name."""
    host = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", request.headers.get("host", ""))
    if not host or not request.client or any(name in request.headers for name in _PROXY_HEADERS):
        return False
    return is_loopback(request.client.host) and is_loopback(host[1] or host[2])


def address(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"


async def read_form(request: Request) -> FormData:
    """A small form that one of our own pages sent."""
    if _is_cross_site(request):
        raise HTTPException(403, "That request came from another site, so it was refused.")
    length = request.headers.get("content-length", "")
    if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > LARGEST_FORM:
        raise HTTPException(413, "That form is too large, or does not give its length. Tick fewer rows.")
    return await request.form(max_files=0, max_fields=LARGEST_FORM)


async def read_signed_form(request: Request, session: Session | None) -> FormData:
    if session is None:
        raise HTTPException(403, READ_ONLY)
    form = await read_form(request)
    if not _same(str(form.get("secret", "")), session.form_secret):
        raise HTTPException(403, "That form is not from this session. Load its page again.")
    return form


def _is_cross_site(request: Request) -> bool:
    """SameSite ignores ports, so a page on another port of this host could send our cookie. It counts as foreign."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    hosts = (request.headers.get("host"), request.headers.get("x-forwarded-host"))
    return origin is not None and origin.partition("://")[2] not in hosts


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
