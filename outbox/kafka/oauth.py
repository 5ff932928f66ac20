"""Call the `kafka_oauth` hook, and keep its token."""

import logging
import math
import pkgutil
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from outbox.errors import ConfigurationError
from outbox.kafka.refusals import Refusal
from outbox.settings import Settings

log = logging.getLogger("outbox.kafka")

HOOK_PATIENCE_SECONDS = 5.0  # a client's constructor gives up after 10
HOOK_RETRY_SECONDS = 3.0


class _Token(NamedTuple):
    value: str
    expires_at: float
    principal: str = ""
    extensions: dict[str, str] | None = None


class Tokens:
    """One hook's tokens, shared by the process's clients, since each scrape of the metrics builds several.

    librdkafka calls it on a thread of its own, so a client that never polls is served too. It never raises: that
    would hang a new client for 10 s and then fail it, where the provider's outage must be waited out like Kafka's.
    """

    def __init__(
        self, hook: Callable[[], Any], *, patience: float = HOOK_PATIENCE_SECONDS, now: Callable[[], float] = time.time
    ) -> None:
        self._hook, self._patience, self._now = hook, patience, now
        self._lock = threading.Lock()
        self._token = _Token("", 0)
        self._ask_at = -math.inf
        self._asking: threading.Thread | None = None
        self.failure: Refusal | None = None

    def __call__(self, _: object) -> tuple[str, float, str, dict[str, str]]:
        self._renew()
        token, now = self._token, self._now()
        soon = now + 2 * HOOK_RETRY_SECONDS  # the client comes back when four fifths of a token's time have passed
        if token.expires_at < now + 0.5:
            token = _Token("none", soon)  # the broker will refuse it, as it would a wrong password
        until = min(token.expires_at, soon) if self.failure else token.expires_at
        return token.value, until, token.principal, token.extensions or {}

    def _renew(self) -> None:
        with self._lock:
            if self._now() >= self._ask_at and not (self._asking and self._asking.is_alive()):
                self._asking = threading.Thread(target=self._ask, name="outbox-oauth", daemon=True)
                self._asking.start()
                self._asking.join(self._patience)
            if self._asking and self._asking.is_alive():
                self._fail(f"has not returned in {self._patience:g} s", "Give its network calls a timeout")

    def _ask(self) -> None:
        try:
            answer = self._hook()
        except BaseException as error:  # its text can quote a secret
            place = traceback.extract_tb(error.__traceback__)[:2][-1]
            cause = f"raised {type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            self._fail(cause, "Call it yourself, with no arguments, to see why")
            return
        if mistake := _mistake_in(answer, self._now()):
            self._fail(f"returned {mistake}", "Return (token, expiry), with the expiry in seconds since 1970")
            return
        self._token, self.failure = _Token(*answer), None
        self._ask_at = (self._now() + self._token.expires_at) / 2

    def _fail(self, cause: str, fix: str) -> None:
        self.failure = Refusal(f"The kafka_oauth hook {cause}", fix)
        self._ask_at = self._now() + HOOK_RETRY_SECONDS
        log.warning("%s.", self.failure)


_tokens_by_hook: dict[object, Tokens] = {}


def tokens_of(settings: Settings) -> Tokens | None:
    if (given := settings.kafka_oauth) is None:
        return None
    hook = _import_hook(given) if isinstance(given, str) else given
    # A function is looked up by id, as it may not be hashable. The entry keeps it alive, so the id is never reused.
    return _tokens_by_hook.setdefault(given if isinstance(given, str) else id(hook), Tokens(hook))


def _import_hook(name: str) -> Callable[[], Any]:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        hook: Callable[[], Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(
            f"kafka_oauth names {name}, which cannot be imported: {error}. "
            "Correct it, install what is missing, or run this from the folder that contains the module."
        ) from None
    if not callable(hook):
        raise ConfigurationError(f"kafka_oauth names {name}, which is not a function. Name one that returns a token.")
    return hook


def _mistake_in(answer: object, now: float) -> str | None:
    """What is wrong with a hook's answer, in words that do not quote it."""
    if not isinstance(answer, tuple | list) or not 2 <= len(answer) <= 4:
        return f"a {type(answer).__name__} that is not a pair"
    token, expiry, principal, extensions = _Token(*answer)
    if not _is_text(token, r"[!-~]+"):
        return "a token that is not text, is empty, or has white space in it"
    if not isinstance(expiry, int | float):
        return "an expiry that is not a number"
    if not now + 0.5 < expiry < 1e11:
        return "an expiry in milliseconds" if expiry >= 1e11 else "an expiry that has passed"
    if not _is_text(principal, r"[^\0]*") or not isinstance(extensions, dict | None):
        return "a third item that is not a principal's name, or a fourth that is not a dict of SASL extensions"
    if not all(_is_text(k, r"(?!auth$)[A-Za-z]+") and _is_text(v, r"[ -~]*") for k, v in (extensions or {}).items()):
        return "a SASL extension whose name is not letters, or whose value is not ASCII text"
    return None


def _is_text(value: object, pattern: str) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value))
