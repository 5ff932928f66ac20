"""Settings: arguments first, then `OUTBOX_*` variables, then `outbox.toml`.

An application shares its variables and its file with the relay and the consumers. A mistake in a setting that only
they use must not fail the application's transactions, so it is kept, and raised when a service asks for the settings.
"""

import difflib
import inspect
import json
import logging
import os
import re
import tomllib
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import UNSET, UnsetType
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from outbox.errors import ConfigurationError
from outbox.timing import span_of

log = logging.getLogger("outbox")

STOCK_BROKER_LIMIT = 1_048_588

Keep = timedelta | Literal["forever"]
HeadersFunction = Callable[[], Mapping[str, str | bytes | None] | None]

_USED_BY_RECORDING = ("schema", "source", "max_event_bytes")
# The settings whose variables are JSON objects, each with an example.
_TABLES = {"kafka": '{"linger.ms": 5}', "schedules": '{"nightly": {"cron": "0 3 * * *", "topic": "jobs"}}'}
# Kubernetes gives every pod such variables for each Service, so one named outbox-metrics sets OUTBOX_METRICS_PORT.
_SERVICE_LINK = re.compile(r"\w+_PORT=(tcp|udp|sctp)://|\w+_(SERVICE_HOST=|SERVICE_PORT|PORT_\d+_(TCP|UDP|SCTP))")

# BaseModel has a deprecated method of the same name as our `schema` setting.
warnings.filterwarnings("ignore", 'Field name "schema" in "Settings"', UserWarning)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    database_url: str | Callable[[], str] | None = Field(None, repr=False)  # a function is asked at each connection
    bootstrap_servers: str | None = None
    schema: str = "outbox"  # type: ignore[assignment]
    source: str = "outbox"
    max_event_bytes: int = Field(STOCK_BROKER_LIMIT, gt=0, le=90_000_000)
    lease_seconds: float = Field(6.0, ge=1, le=3600)
    fenced_topics: Literal["compacted", "all", "none"] = "compacted"
    keep_sent: Keep = timedelta(days=7)
    keep_processed: Keep = timedelta(days=30)
    keep_abandoned: Keep = "forever"
    metrics_port: int | None = Field(None, ge=1, le=65535)
    metrics_host: str = Field("127.0.0.1", min_length=1)
    log_format: Literal["text", "json"] = "text"
    dashboard_token: str | None = Field(None, repr=False)
    debezium_id_header: bool = False
    ignore_id_header: list[str] = Field(default_factory=list)  # topics
    kafka: dict[str, Any] = Field(default_factory=dict, repr=False)
    kafka_oauth: str | Callable[[], Any] | None = Field(None, repr=False)  # imported only by a Kafka client
    schedules: dict[str, Any] = Field(default_factory=dict, repr=False)  # checked by whoever uses them

    # What is wrong, by the name of the setting. Such a setting has no value, so that nothing runs on its default.
    _mistakes: dict[str, str] = PrivateAttr(default_factory=dict)

    if not TYPE_CHECKING:  # a type checker would take it to mean that every attribute exists

        def __getattr__(self, name: str) -> object:
            if name in type(self).model_fields and name in self._mistakes:
                raise ConfigurationError(self._mistakes[name])
            return super().__getattr__(name)

    @field_validator("database_url", mode="before")
    @classmethod
    def _url_text(cls, url: object) -> object:
        render = getattr(url, "render_as_string", None)  # SQLAlchemy's URL, whose str() hides the password
        return render(hide_password=False) if render else url

    @field_validator("keep_sent", "keep_processed", "keep_abandoned", mode="before")
    @classmethod
    def _span_with_unit(cls, given: object) -> object:
        """Pydantic would take a bare 7 for seconds, and days were probably meant."""
        if isinstance(given, str) and given.strip().lower() == "forever":
            return "forever"
        span = span_of(given)
        if isinstance(span, timedelta) and timedelta(seconds=1) <= span <= timedelta(days=36500):
            return span
        raise ValueError('write a time with its unit (s, m, h, d or w), such as "30d", or "forever". The least is "1s"')

    @field_validator("schema")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        # The name is pasted into SQL, where other characters would need escaping in function bodies and placeholders.
        if not re.fullmatch(r"[\w .-]+", name) or len(name.encode()) > 63:
            raise ValueError("use at most 63 bytes of letters, digits, '_', '-', '.' and spaces")
        return name

    @field_validator("source")
    @classmethod
    def _uri_reference(cls, source: str) -> str:
        if not re.fullmatch(r"(?!#)[!-~]{1,200}", source):
            raise ValueError("use a URI reference of at most 200 characters, such as /shop")
        return source

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _one_string(cls, servers: object) -> object:
        return ",".join(map(str, servers)) if isinstance(servers, list) else servers

    @field_validator("ignore_id_header", mode="before")
    @classmethod
    def _topics(cls, given: object) -> object:
        if not isinstance(given, str | list | tuple):
            return given
        names = [
            name.strip() for each in ([given] if isinstance(given, str) else given) for name in str(each).split(",")
        ]
        if not all(re.fullmatch(r"[\w.-]*", name, re.ASCII) for name in names):
            raise ValueError("give topics' names, separated by commas, such as orders,payments")
        return [name for name in names if name]

    @field_validator("kafka")
    @classmethod
    def _dotted_names(cls, properties: dict[str, Any]) -> dict[str, Any]:
        return dict(_flatten(properties))

    @field_validator("kafka_oauth", mode="before")
    @classmethod
    def _function_or_its_name(cls, hook: object) -> object:
        named = isinstance(hook, str) and re.fullmatch(r"\s*\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*\s*", hook)
        if hook is None or named or callable(hook):
            return hook
        raise ValueError("give a function, or MODULE:NAME. For `token` in shop/auth.py, write shop.auth:token")

    def require(self, name: str) -> str:
        """Return a setting that has no default, or say how to give it."""
        if value := getattr(self, name) or fallbacks.get(name):
            return str(value() if callable(value) else value)
        raise ConfigurationError(f"{name} is not set. Set OUTBOX_{name.upper()}, or {name} in outbox.toml.")

    def qualify(self, statement: str) -> str:
        """Put the quoted schema name in the place of `{schema}`."""
        return statement.replace("{schema}", f'"{self.schema}"')


_current: Settings | None = None
_arguments: dict[str, Any] = {}  # of the last `configure`
_kept: dict[str, Any] = {}
# Apart from the settings, so that a later `configure`, such as a command's, cannot silently drop a tenant's header.
_headers: HeadersFunction | None = None
# What a framework knows of a required setting that was not given. outbox.django puts the database here.
fallbacks: dict[str, Callable[[], str]] = {}


def configure(
    *, config: str | Path | None = None, headers: HeadersFunction | UnsetType | None = UNSET, **settings: Any
) -> Settings:
    """Set this process's settings. Arguments override `OUTBOX_*` variables, which override the `config` file.

    Calling it is optional: the first use of the package reads the variables and `./outbox.toml`. It raises
    `ConfigurationError` for a wrong argument, or a wrong setting that `record` uses. Services report the others.

    Every call of `record` adds the headers that `headers()` returns. That function stays until another, or None, is
    given. A call that gives nothing else leaves the settings as they are.
    """
    global _headers
    if headers is UNSET:
        return _replace(config, settings)
    if headers is not None and (not callable(headers) or inspect.iscoroutinefunction(headers)):
        raise ConfigurationError('headers must be a plain function, such as lambda: {"tenant": tenant.get()}.')
    result = _replace(config, settings) if config or settings else for_recording()
    _headers = headers
    return result


def headers_function() -> HeadersFunction | None:
    return _headers


def _replace(config: str | Path | None, settings: dict[str, Any]) -> Settings:
    global _current, _arguments
    given = _kept | {name: value for name, value in {"config": config, **settings}.items() if value is not None}
    _current = _read(given.get("config"), {name: value for name, value in given.items() if name != "config"})
    _arguments = given
    return _current


@contextmanager
def keeping(**settings: Any) -> Iterator[None]:
    """In this block, `configure` adds to these settings and to the arguments of its last call, and forgets neither.

    A command calls it with its flags. Under Django's manage.py, that is after the application has called it.
    """
    global _current, _arguments, _kept
    before = _current, _arguments, _kept
    _kept = _arguments | settings
    try:
        yield
    finally:
        _current, _arguments, _kept = before


def for_recording() -> Settings:
    """This process's settings, for the calls in the application's transactions. Other settings may be wrong."""
    return _current or configure()


def current() -> Settings:
    """This process's settings, for a service or a command. Raises `ConfigurationError` if any of them is wrong."""
    return _without_mistakes(for_recording())


def load(*, config: str | Path | None = None, **settings: Any) -> Settings:
    """Read settings without making them the process's. Raises `ConfigurationError` if any of them is wrong."""
    return _without_mistakes(_read(config, settings))


def _without_mistakes(settings: Settings) -> Settings:
    if settings._mistakes:
        raise ConfigurationError(" ".join(settings._mistakes.values()))
    return settings


def _read(config: str | Path | None, arguments: dict[str, Any]) -> Settings:
    given = {name: value for name, value in arguments.items() if value is not None}
    variables, unreadable = _read_variables()
    values = _merge([_read_file(config or os.environ.get("OUTBOX_CONFIG")), variables, given])
    wrong = _mistakes_in(values)
    if urgent := [text for name, text in wrong.items() if name in given or _affects_recording(name, values[name])]:
        raise ConfigurationError(" ".join(urgent))
    settings = Settings(**{name: value for name, value in values.items() if name not in wrong})
    settings._mistakes = unreadable | wrong
    for name in settings._mistakes:
        vars(settings).pop(name, None)
    return settings


def _mistakes_in(values: dict[str, Any]) -> dict[str, str]:
    known = Settings.model_fields
    mistakes = {name: f"Unknown setting {name!r}. {suggestion(name, known)}" for name in values if name not in known}
    try:
        Settings(**{name: value for name, value in values.items() if name in known})
    except ValidationError as error:  # its own text repeats the input, which may be a password
        for problem in error.errors():
            name, cause = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            mistakes.setdefault(name, f"Setting {name}: {cause}.")
    return mistakes


def _affects_recording(name: str, value: object) -> bool:
    """An unknown name does if it looks like a setting that `record` uses, or is a table that has one."""
    if name in Settings.model_fields:
        return name in _USED_BY_RECORDING
    if isinstance(value, dict) and any(_affects_recording(*each) for each in value.items()):
        return True
    return _closest(name.lower().removeprefix("outbox_"), Settings.model_fields, cutoff=0.6) in _USED_BY_RECORDING


def _read_variables() -> tuple[dict[str, Any], dict[str, str]]:
    """Return the values, and what is wrong with each variable that cannot be read."""
    values: dict[str, Any] = {}
    mistakes: dict[str, str] = {}
    for variable, text in os.environ.items():
        prefix, _, name = variable.lower().partition("_")
        if prefix != "outbox" or not text or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        if name in _TABLES:
            try:
                values[name] = dict(json.loads(text).items())
            except (ValueError, AttributeError):
                mistakes[name] = f"{variable} takes a JSON object, such as {_TABLES[name]}."
        elif name in Settings.model_fields:
            values[name] = text
        elif close := _closest(name, Settings.model_fields, cutoff=0.8):
            # Only a warning, because other programs may use the prefix too.
            log.warning("%s is not a setting, and is ignored. Did you mean OUTBOX_%s?", variable, close.upper())
    return values, mistakes


def _read_file(named: str | Path | None) -> dict[str, Any]:
    path = Path(named or "outbox.toml")
    # Unlike Path.exists, this does not raise in a working directory that the process may not enter.
    if not named and not os.path.lexists(path):
        return {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}.{_look_alike(text)}") from None
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None


def _look_alike(text: str) -> str:
    """TextEdit and web pages put in characters that pass for a space or a quote, so a position alone is no help."""
    if found := re.search(r"(?m)^[^#\"'\n]*?([\xa0\u2018\u2019\u201c\u201d])", text):
        line = text.count("\n", 0, found.start()) + 1
        return f" Line {line} has a {unicodedata.name(found[1]).lower()}. Type a plain one in its place."
    return ""


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """A later layer's value replaces an earlier one's, except that Kafka's properties merge one by one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            below = merged.get(name)
            tables = name == "kafka" and isinstance(below, dict) and isinstance(value, dict)
            merged[name] = dict([*_flatten(merged[name]), *_flatten(value)]) if tables else value
    return merged


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `linger.ms` as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def suggestion(name: str, known: Collection[str]) -> str:
    close = _closest(name, known, cutoff=0.6)
    return f"Did you mean {close}?" if close else f"Known: {', '.join(known)}."


def _closest(name: str, known: Collection[str], *, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)), None)
