"""Import the application's modules, as named on the command line."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from outbox.errors import ConfigurationError


def import_module(name: str) -> ModuleType:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigurationError(f"{name!r} is not a module's name. For shop/events.py, write shop.events.")
    if (here := str(Path.cwd())) not in sys.path[:1]:
        sys.path.insert(0, here)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the application's own imports, which its traceback will show
        raise ConfigurationError(f"There is no module {name}. Run this from the folder that contains it.") from None
