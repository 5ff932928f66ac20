"""For an application's tests: see what it recorded, and deliver that to its consumers with no broker.

`watching` is the way in. It finds the test's transaction through `binds`, reads what was `recorded`, and makes
`assertions` on it. A `delivery` takes each consumer through a `runner`, on a `borrowed` connection if need be.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Every pytest run imports this package on its way to the plugin, so these load on first use.
_MODULES = {
    "AsyncEvents": "watching",
    "Events": "watching",
    "Recorded": "recorded",
    "Report": "report",
    "awatch": "watching",
    "watch": "watching",
}

if TYPE_CHECKING:
    from outbox.testing.recorded import Recorded
    from outbox.testing.report import Report
    from outbox.testing.watching import AsyncEvents, Events, awatch, watch
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["AsyncEvents", "Events", "Recorded", "Report", "awatch", "watch"]
