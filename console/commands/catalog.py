import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from outbox.errors import ConfigurationError


def catalog(
    modules: Annotated[
        list[str], typer.Argument(metavar="MODULE...", help="Modules that import the event classes and the consumers.")
    ],
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier catalog. Print what breaks it, and then exit 1.")
    ] = None,
) -> None:
    """Print the event classes, and who handles what, as AsyncAPI 3. It connects to nothing."""
    import json

    from outbox.classes import declarations
    from outbox.console.catalog.changes import breaking_changes
    from outbox.console.catalog.document import document, imported_consumers
    from outbox.console.loading import import_module

    with redirect_stdout(sys.stderr):  # what a module prints must not end up in the document
        for module in modules:
            import_module(module)
    current = document(modules[0].partition(".")[0], declarations.values(), imported_consumers())
    if against is None:
        if not current["channels"]:
            raise ConfigurationError("These modules import no event class and no handler. Name the ones that do.")
        print(json.dumps(current, indent=2))
        return
    try:
        changes = list(breaking_changes(json.loads(against.read_bytes()), current))
    except OSError as error:
        raise ConfigurationError(f"Cannot read {against}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigurationError(f"{against} is not what `outbox catalog` prints. Save its output unchanged.") from None
    print("\n".join(changes) or f"Nothing breaks {against}.")
    if changes:
        raise typer.Exit(1)
