"""Settings: arguments first, then `OUTBOX_*` variables, then `outbox.toml`."""

import difflib
import logging
import os
import re
import tomllib
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from outbox.errors import ConfigurationError
from outbox.timing import span_of

log = logging.getLogger("outbox")

STOCK_BROKER_LIMIT = 1_048_588

Keep = timedelta | Literal["forever"]

# BaseModel has a deprecated method of the same name as our `schema` setting.
warnings.filterwarnings("ignore", 'Field name "schema" in "Settings"', UserWarning)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OUTBOX_", env_ignore_empty=True, str_strip_whitespace=True)

    database_url: str | None = Field(None, repr=False)
    bootstrap_servers: str | None = None
    schema: str = "outbox"  # type: ignore[assignment]
    source: str = "outbox"
    max_event_bytes: int = Field(STOCK_BROKER_LIMIT, gt=0, le=90_000_000)
    lease_seconds: float = Field(6.0, ge=1, le=3600)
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

    @field_validator("database_url", mode="before")
    @classmethod
    def _url_text(cls, url: object) -> object:
        render = getattr(url, "render_as_string", None)  # SQLAlchemy's URL, whose str() hides the password
        return render(hide_password=False) if render else url

    @field_validator("keep_sent", "keep_processed", "keep_abandoned", mode="before")
    @classmethod
    def _span_with_unit(cls, given: object) -> object:
        """Pydantic would take a bare 7 for seconds, and days were probably meant."""
        span = span_of(given.strip().lower() if isinstance(given, str) and not given.endswith("M") else given)
        if span == "forever" or (isinstance(span, timedelta) and timedelta(seconds=1) <= span <= timedelta(days=36500)):
            return span
        raise ValueError('write a time with its unit (s, m, h, d or w), such as "30d", or "forever". The least is "1s"')

    @field_validator("schema")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        # What is left out would need escaping in function bodies and in each driver's placeholders.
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
        if value := getattr(self, name):
            return str(value)
        raise ConfigurationError(f"{name} is not set. Set OUTBOX_{name.upper()}, or {name} in outbox.toml.")

    def qualify(self, statement: str) -> str:
        """Put the quoted schema name in the place of `{schema}`."""
        return statement.replace("{schema}", f'"{self.schema}"')


_current: Settings | None = None


def configure(*, config: str | Path | None = None, **settings: Any) -> Settings:
    """Set this process's settings. Arguments override `OUTBOX_*` variables, which override the `config` file.

    Calling it is optional: the first use of the package reads the variables and `./outbox.toml`.
    """
    global _current
    _current = load(config=config, **settings)
    return _current


def current() -> Settings:
    return _current or configure()


def load(*, config: str | Path | None = None, **settings: Any) -> Settings:
    """Read settings as `configure` does, without making them the process's."""
    given = {name: value for name, value in settings.items() if value is not None}
    _warn_of_misspelt_variables()
    try:
        layers = [_read_file(config or os.environ.get("OUTBOX_CONFIG")), EnvSettingsSource(Settings)(), given]
        return Settings(**_known(_merge(layers)))
    except SettingsError:
        raise ConfigurationError(
            'OUTBOX_KAFKA and OUTBOX_SCHEDULES take a JSON object, such as {"linger.ms": 5}.'
        ) from None
    except ValidationError as error:
        # The error's own text repeats the input, which may be a password.
        raise ConfigurationError(" ".join(map(_explain, error.errors()))) from None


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


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    """BaseSettings would take `SCHEMA` over `schema`, whatever its layer, and `_env_file` as an order to itself."""
    for name in settings:
        if name not in Settings.model_fields:
            raise ConfigurationError(f"Unknown setting {name!r}. {suggestion(name, Settings.model_fields)}")
    return settings


def suggestion(name: str, known: Collection[str]) -> str:
    close = _closest(name, known, cutoff=0.6)
    return f"Did you mean {close}?" if close else f"Known: {', '.join(known)}."


def _warn_of_misspelt_variables() -> None:
    """Only a warning, because the prefix is not ours alone: Kubernetes sets OUTBOX_PORT for a service of that name."""
    for variable in os.environ:
        prefix, _, name = variable.lower().partition("_")
        if prefix == "outbox" and (close := _closest(name, Settings.model_fields, cutoff=0.8)) not in (None, name):
            log.warning("%s is not a setting, and is ignored. Did you mean OUTBOX_%s?", variable, str(close).upper())


def _closest(name: str, known: Collection[str], *, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)), None)


def _explain(problem: Mapping[str, Any]) -> str:
    return f"Setting {problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}."
