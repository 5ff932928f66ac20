"""Settings: arguments first, then `OUTBOX_*` variables, then `outbox.toml`."""

import difflib
import os
import re
import tomllib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from outbox.errors import ConfigurationError

STOCK_BROKER_LIMIT = 1_048_588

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
    kafka: dict[str, Any] = Field(default_factory=dict, repr=False)

    @field_validator("schema")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        # What is left out would need escaping in function bodies and in each driver's placeholders.
        if not re.fullmatch(r"[\w .-]+", name) or len(name.encode()) > 63:
            raise ValueError("use at most 63 bytes of letters, digits, '_', '-', '.' and spaces")
        return name

    @field_validator("source")
    @classmethod
    def _uri_reference(cls, source: str) -> str:
        if not re.fullmatch(r"[!-~]{1,200}", source):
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
    try:
        layers = [_read_file(config or os.environ.get("OUTBOX_CONFIG")), EnvSettingsSource(Settings)(), given]
        return Settings(**_merge(layers))
    except SettingsError:
        raise ConfigurationError('OUTBOX_KAFKA must be a JSON object, such as {"linger.ms": 5}.') from None
    except ValidationError as error:
        # The error's own text repeats the input, which may be a password.
        raise ConfigurationError(" ".join(map(_explain, error.errors()))) from None


def _read_file(named: str | Path | None) -> dict[str, Any]:
    path = Path(named or "outbox.toml")
    if not named and not path.exists():
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}.") from None
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            below = merged.get(name)
            tables = isinstance(below, dict) and isinstance(value, dict)
            merged[name] = dict([*_flatten(merged[name]), *_flatten(value)]) if tables else value
    return merged


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `linger.ms` as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        return f"Setting {name}: {problem['msg'].removeprefix('Value error, ')}."
    known = list(Settings.model_fields)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"Unknown setting {name!r}. " + (f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}.")
