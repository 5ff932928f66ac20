"""A schedule as `outbox.toml` defines it, and which of its instants to fire. No I/O."""

import heapq
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from outbox import timing
from outbox.errors import ConfigurationError, InvalidEventError
from outbox.message import EventRow, Message, is_topic, prepare
from outbox.settings import Settings, suggestion

INSTANTS_PER_STEP = 1000
_SECOND, _MINUTE, _HOUR, _DAY = timedelta(seconds=1), timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

Span = Annotated[timedelta, BeforeValidator(timing.span_of), Field(ge=timedelta(0), le=timedelta(days=366))]


class Occurrence(NamedTuple):
    scheduled_for: datetime
    overdue_at: datetime


class ScheduleStep(NamedTuple):
    reached: datetime
    skipped: list[Occurrence]
    runs: list[Occurrence]
    following: Occurrence


class Schedule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    cron: str
    topic: str
    timezone: ZoneInfo = ZoneInfo("UTC")
    type: str | None = None
    data: Any = Field(default_factory=dict, repr=False)
    offset: Span = timedelta(0)
    missed: Literal["once", "all", "skip"] = "once"
    overlap: bool = False
    overdue_after: Span | None = None
    success: Literal["processed", "sent"] = "processed"

    @field_validator("cron")
    @classmethod
    def _comes_round(cls, cron: str) -> str:
        cron = _NICKNAMES.get(cron.lower(), cron)
        if cron.startswith("@"):
            raise ValueError(f"there is no {cron}. Write five fields, or one of {', '.join(_NICKNAMES)}")
        try:
            next(CronSim(cron, datetime.now(UTC)))
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()}. Write five fields, or six with the seconds first") from None
        except StopIteration:
            raise ValueError("no date matches it") from None
        return " ".join(cron.split())

    def event(self, name: str, settings: Settings) -> EventRow:
        """Runs that share a key are handled one at a time."""
        message = Message(self.topic, self.data, type=self.type)
        if not self.overlap:
            message.key = name
        return prepare(message, settings)[1]

    def instants(self, after: datetime) -> Iterator[datetime]:
        """In UTC. A fixed time in an hour that repeats comes once, and one in a missing hour comes as that ends."""
        seconds = [second * _SECOND for second in sorted(CronSim(self.cron, after).seconds)]
        for minute in self._minutes(after - _MINUTE):
            for instant in (minute.astimezone(UTC) + second for second in seconds):
                if instant > after:
                    yield (after := instant)

    def step(self, reached: datetime, now: datetime) -> ScheduleStep:
        """What to do about the instants after `reached` that are due, or about the first of them if they are many."""
        due: list[tuple[datetime, datetime]] = []
        for instant, following in pairwise(self.instants(reached)):
            if instant + self.offset > now or len(due) == INSTANTS_PER_STEP:
                break
            due.append((instant, following))
        step = ScheduleStep(due[-1][0] if due else reached, [], [], self._run(instant, following))
        for instant, following in due:
            fires = self._fires(instant, following, now - self.offset)
            (step.runs if fires else step.skipped).append(self._run(instant, following))
        return step

    def _minutes(self, after: datetime) -> Iterator[datetime]:
        """In order, but they may start before `after`, and repeat."""
        fields = self.cron.split()[-5:]
        if not any(field.startswith("*") for field in fields[:2]):
            # cronsim keeps the rule for fixed times only with five fields, which is why the seconds are added apart.
            return CronSim(" ".join(fields), after.astimezone(self.timezone))
        # For an interval, cronsim steps over hours as if clocks always changed by a whole one, and loses runs where
        # they do not. So it is given plain local times, from the earliest that the clock can still show.
        today, tomorrow = ((after + days * _DAY).astimezone(self.timezone).replace(tzinfo=None) for days in (0, 1))
        start = min(today, tomorrow - _DAY)
        return heapq.merge(*(self._when_shown(CronSim(" ".join(fields), start), fold) for fold in (0, 1)))

    def _when_shown(self, local_times: Iterator[datetime], fold: int) -> Iterator[datetime]:
        """When the clock shows each for the first time, or with `fold` the last. One that it skips is left out."""
        for local in local_times:
            instant = local.replace(tzinfo=self.timezone, fold=fold).astimezone(UTC)
            if instant.astimezone(self.timezone).replace(tzinfo=None) == local:
                yield instant

    def _fires(self, instant: datetime, following: datetime, now: datetime) -> bool:
        # A takeover or a short restart does not make a run missed.
        on_time = now - instant <= min(max((following - instant) / 10, _SECOND), _MINUTE)
        return on_time or self.missed == "all" or (self.missed == "once" and following > now)

    def _run(self, instant: datetime, following: datetime) -> Occurrence:
        patience = self.overdue_after or min(max(following - instant, 10 * _SECOND), _HOUR)
        return Occurrence(instant, instant + self.offset + patience)


def read(settings: Settings) -> dict[str, Schedule]:
    """Raises for the first schedule that is wrong, by name."""
    return {name: _checked(name, table, settings) for name, table in settings.schedules.items()}


def _checked(name: str, table: object, settings: Settings) -> Schedule:
    try:
        if not is_topic(name):
            raise InvalidEventError("Its name must be 1 to 249 ASCII letters, digits, '.', '_' or '-'.")
        if not isinstance(table, Mapping):
            raise InvalidEventError("It must be a table with a cron and a topic, under [schedules.NAME].")
        schedule = Schedule.model_validate(table)
        schedule.event(name, settings)
        return schedule
    except ValidationError as error:
        problem = " ".join(map(_explain, error.errors()))
    except InvalidEventError as error:
        problem = str(error)
    raise ConfigurationError(f"Schedule {name!r}: {problem}")


def _explain(problem: Mapping[str, Any]) -> str:
    field = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"There is no option {field!r}. {suggestion(field, Schedule.model_fields)}"
    if field == "timezone":
        return f"timezone: {problem['input']!r} is not a known zone. Use a name such as Europe/Amsterdam."
    if problem["type"] == "time_delta_parsing":
        return f"{field}: write {timing.SPAN_HINT}."
    return f"{field}: {problem['msg'].removeprefix('Value error, ')}."
