"""Look at objects whose types come from modules that this process may not have imported."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def is_instance(target: object, module: str, *classes: str) -> bool:
    """`isinstance`, for classes of a module that this process may not have imported."""
    loaded = sys.modules.get(module)
    # While another thread is importing the module, a class may be missing from it, and then has no instances.
    return isinstance(target, tuple(getattr(loaded, name, ()) for name in classes))


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """From Python 3.14 this evaluates every annotation. By default, a name imported only for type checkers raises."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)
