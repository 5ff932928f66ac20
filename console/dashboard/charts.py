"""Lay out a time series. Positions are percentages, so that a chart fills any width and its text keeps its size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from outbox.timing import duration

_TIME_STEPS = (60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_AGE_STEPS = (0.5, 1, 2, 5, 10, 15, 30, *_TIME_STEPS, 86_400)
_ROWS, _COLUMNS = 4, 5


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, str]  # each name's SVG points
    latest: dict[str, str]
    rows: list[tuple[float, str]]
    columns: list[tuple[float, str]]
    readings: list[tuple[float, str]]  # what pointing at each place shows


def rate(value: float) -> str:
    if value >= 1000:
        return f"{value / 1000:.3g}k/s" if value < 999_500 else f"{value / 1e6:.3g}M/s"
    return f"{value:.0f}/s" if value >= 100 else f"{round(value, 2 if value >= 0.1 else 3):.3g}/s"


def age(seconds: float) -> str:
    return duration(seconds) if seconds else "0 s"


def chart(title: str, times: Sequence[datetime], series: Mapping[str, Sequence[float]], *, ages: bool = False) -> Chart:
    label: Callable[[float], str] = age if ages else rate
    peak = max((max(values, default=0) for values in series.values()), default=0)
    step = _age_step(peak / _ROWS) if ages else _round_step((peak or 2) / _ROWS)
    rows = max(2, math.ceil(peak / step))
    places = [round(100 * n / max(1, len(times) - 1), 2) for n in range(len(times))]

    def height(value: float) -> float:
        return round(100 - 100 * value / (rows * step), 2)

    def reading(n: int) -> str:
        values = [f"{name} {label(each[n])}" for name, each in series.items()]
        return " · ".join([f"{times[n].astimezone(UTC):%H:%M:%S}", *values])

    return Chart(
        title,
        {
            name: " ".join(f"{x},{height(y)}" for x, y in zip(places, each, strict=True))
            for name, each in series.items()
        },
        {name: label(each[-1] if each else 0) for name, each in series.items()},
        [(height(n * step), label(n * step) if n else "0") for n in range(rows + 1)],
        _columns(times[0].timestamp(), times[-1].timestamp()) if len(times) > 1 else [],
        [(x, reading(n)) for n, x in enumerate(places)],
    )


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(least, 0.001)))
    return next(power * each for each in (1, 2, 5, 10) if power * each >= least)


def _age_step(least: float) -> float:
    return next((each for each in _AGE_STEPS if each >= least), None) or 86_400 * _round_step(least / 86_400)


def _columns(start: float, end: float) -> list[tuple[float, str]]:
    step = next((each for each in _TIME_STEPS if each * _COLUMNS >= end - start), _TIME_STEPS[-1])
    marks = range(math.ceil(start / step) * step, int(end) + 1, step)
    return [(round(100 * (at - start) / (end - start), 2), f"{datetime.fromtimestamp(at, UTC):%H:%M}") for at in marks]
