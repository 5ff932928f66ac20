"""A registered function with its options. Whatever is wrong with either is refused here, before any event runs."""

import inspect
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import NoneType, SimpleNamespace
from typing import Any, Literal, TypedDict

from outbox.classes import declarations, why_undeclared
from outbox.consumers.event import Event
from outbox.consumers.messages import decoding
from outbox.consumers.retry import Duration, RetryPolicy, count, seconds
from outbox.errors import ConfigurationError
from outbox.imports import signature
from outbox.message import TOPIC_RULE, is_topic

Kind = Literal["handler", "batch", "external"]

CONCURRENCY: dict[Kind, int] = {"handler": 8, "batch": 1, "external": 100}
LONGEST_TIMEOUT = 7 * 86_400


class Options(TypedDict, total=False):
    type: str | None
    """Only events of this type. By default, all of the topic's."""
    retry: RetryPolicy
    on_dead: Literal["hold", "skip"]
    """Whether a dead letter holds its key, as it does by default, or lets later events pass it."""
    timeout: Duration
    """After this long, 60 s by default, a call has failed."""
    concurrency: int
    """The most calls at once in this process."""
    priority: int
    """When calls wait for a free worker, higher goes first. The default is 0."""
    rate_limit: float | None
    """The most events a second in this process."""
    breaker: int | None
    """After this many different events fail in a row, 20 by default, the handler pauses. None never pauses."""
    dedup_by: Callable[[Event[Any]], object] | None
    """Returns a business id. Of the events that share one, only the first is handled."""
    decode: decoding.DecodeFunction | None
    """Turns the message's bytes into `event.data`. A tombstone stays None.

    If it requires a second argument, that has the message's `topic` and `headers`.
    """


@dataclass(frozen=True, eq=False)
class Handler:
    kind: Kind
    function: Callable[..., Any]
    name: str
    topic: str
    type: str | None
    decode: decoding.Decoder
    retry: RetryPolicy
    dead_holds: bool
    timeout: float
    concurrency: int
    size: int
    priority: int
    rate_limit: float | None
    breaker: int | None
    dedup_by: Callable[[Event[Any]], object] | None
    payload: Any = Any  # what `decode` gives, as far as that is declared
    decodes_locally: bool = False  # a codec or a `decode` function may wait for a schema registry

    @property
    def is_transactional(self) -> bool:
        return self.kind != "external"

    @cached_property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))


def build(
    kind: Kind,
    function: Callable[..., Any],
    source: str | type,
    size: int,
    options: Options,
    takes_session: bool = True,
) -> Handler:
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        topic, options = _route(source, options)
        _check_options(topic, options)
        _check_function(kind, function, takes_session)
        breaker, decode = options.get("breaker", 20), options.get("decode")
        payload = Any if decode else _payload(kind, function, source)
        return Handler(
            kind=kind,
            function=function,
            name=name,
            topic=str.__str__(topic),  # str() would give a str enum's name, not its value
            type=(given := options.get("type")) and str.__str__(given),
            decode=decoding.custom(decode) if decode else _decoder(payload),
            retry=options.get("retry", RetryPolicy()),
            dead_holds=options.get("on_dead", "hold") == "hold",
            timeout=seconds(options.get("timeout", 60), "timeout", least=0.001, most=LONGEST_TIMEOUT),
            concurrency=count(options.get("concurrency", CONCURRENCY[kind]), "concurrency"),
            size=count(size, "size"),
            priority=options.get("priority", 0),
            rate_limit=options.get("rate_limit"),
            breaker=None if breaker is None else count(breaker, "breaker"),
            dedup_by=options.get("dedup_by"),
            payload=payload,
            decodes_locally=not (decode or decoding.codecs_in(payload)),
        )
    except ConfigurationError as error:
        raise ConfigurationError(f"Cannot register {name} with @{kind}: {error}") from None


def _route(source: str | type, options: Options) -> tuple[str, Options]:
    """An event class stands for its topic and its `type=`."""
    if not isinstance(source, type):
        return source, options
    if (declared := declarations.get(source)) is None:
        raise ConfigurationError(why_undeclared(source))
    if options.get("type") is not None or options.get("decode"):
        raise ConfigurationError(f"{source.__name__} declares its own type and codec. Leave out type= and decode=.")
    return declared.topic, options | {"type": declared.type}


def _check_options(topic: object, options: Options) -> None:
    known = Options.__annotations__
    if unknown := options.keys() - known:
        raise ConfigurationError(f"there is no option {min(unknown)}. The options are {', '.join(known)}.")
    kind, rate, dedup_by = options.get("type"), options.get("rate_limit"), options.get("dedup_by")
    rules = {
        f"{topic!r:.80} is not a legal topic. {TOPIC_RULE}": is_topic(topic),
        "type must be one name. For several, stack the decorator.": kind is None or (isinstance(kind, str) and kind),
        "retry must be a RetryPolicy.": isinstance(options.get("retry", RetryPolicy()), RetryPolicy),
        'on_dead must be "hold" or "skip".': options.get("on_dead", "hold") in ("hold", "skip"),
        "priority must be a whole number.": isinstance(options.get("priority", 0), int),
        "rate_limit must be a number of events a second, above 0.": (
            rate is None or (isinstance(rate, int | float) and 0 < rate < float("inf"))
        ),
        'dedup_by must be a function, such as lambda event: event.data["id"].': dedup_by is None or callable(dedup_by),
        "decode must be a function of bytes, such as Order.FromString.": callable(options.get("decode") or bytes),
    }
    for rule, kept in rules.items():
        if not kept:
            raise ConfigurationError(rule)


def _check_function(kind: Kind, function: Callable[..., Any], takes_session: bool) -> None:
    if not callable(function) or inspect.isclass(function):
        raise ConfigurationError("it is not a function.")
    forms = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(form) or inspect.isasyncgenfunction(form) for form in forms):
        raise ConfigurationError("it is a generator, whose body would never run. Remove the yield.")
    arguments = ["events" if kind == "batch" else "event"]
    if takes_session and kind != "external":
        arguments.append("session")
    try:
        with suppress(ValueError):  # a wrapper written in C has no signature of its own
            signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        raise ConfigurationError(f"it must take ({', '.join(arguments)}).") from None


def _payload(kind: Kind, function: Callable[..., Any], source: str | type) -> Any:
    """The type to decode to. With an event class, the annotation only says whether tombstones are welcome."""
    annotated = _annotated_payload(kind, function)
    if not isinstance(source, type):
        return annotated
    members = decoding.members(annotated)
    if not any(_accepts(member, source) for member in members):
        shown = getattr(annotated, "__name__", annotated)
        raise ConfigurationError(f"it declares Event[{shown}], and would be given Event[{source.__name__}].")
    return source | None if NoneType in members else source


def _accepts(annotation: Any, kind: type) -> bool:
    try:
        return annotation is Any or issubclass(kind, typing.get_origin(annotation) or annotation)
    except TypeError:  # a Protocol or a TypeVar, which only a type checker can judge
        return True


def _annotated_payload(kind: Kind, function: Callable[..., Any]) -> Any:
    declared = _first_annotation(function)
    container = typing.get_origin(declared)
    if kind == "batch" and isinstance(container, type) and issubclass(container, Iterable):
        declared = next(iter(typing.get_args(declared)), Any)
    elif kind == "batch" and declared is list:
        declared = Any
    elif kind == "batch" and declared is not Any:
        raise ConfigurationError("annotate its first argument as list[Event] or list[Event[YourType]].")
    if declared not in (Any, object, Event) and typing.get_origin(declared) is not Event:
        raise ConfigurationError("annotate the event as Event or Event[YourType]. Its payload is event.data.")
    return next(iter(typing.get_args(declared)), Any)


def _decoder(data: Any) -> decoding.Decoder:
    try:
        return decoding.decoder(data)
    except (TypeError, NameError) as error:
        raise ConfigurationError(f"a payload cannot be decoded to {data}: {error}.") from None


def _first_annotation(function: Callable[..., Any]) -> Any:
    """Only the event's annotation is resolved, because the others may name imports meant for type checkers."""
    first = next(iter(signature(function).parameters.values()), None)
    if first is None or first.annotation is first.empty:
        return Any
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)
    try:
        return typing.get_type_hints(SimpleNamespace(__annotations__={"first": first.annotation}), names)["first"]
    except NameError as error:
        raise ConfigurationError(f"in its annotation, {error}. Define or import it at the top of the module.") from None
