"""Enter the application's middleware around a call of its handler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from outbox.consumers.definition import Middleware
from outbox.errors import ConfigurationError


@contextmanager
def around(span: AbstractContextManager[None], functions: tuple[Middleware, ...], argument: object) -> Iterator[None]:
    """The first is outermost. Each may replace the handler's error with another, but cannot swallow it.

    Otherwise the event would count as processed, although its handler had failed or had never been called.
    """
    failure: BaseException | None = None
    with span:
        with ExitStack() as stack:
            try:
                for function in functions:
                    stack.enter_context(_manager(function, argument))
                yield
            except BaseException as error:
                failure = error
                raise
        if failure is not None:
            raise failure


def _manager(function: Middleware, argument: object) -> AbstractContextManager[object]:
    if not isinstance(manager := function(argument), AbstractContextManager):
        raise ConfigurationError(
            f"Middleware must return a context manager, not {type(manager).__name__}. "
            "Use contextlib.contextmanager on a plain def, also around async handlers."
        )
    return manager
