"""A benchmark, its target, and the entry that its runs make in the results."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import Any, NamedTuple

from benchmarks.stage import Stage

Figures = dict[str, float]  # one run's, or the medians: "ours", usually "peer", and any others worth showing
Entry = dict[str, Any]


class Target(NamedTuple):
    text: str
    is_met: Callable[[Figures], bool]


def at_least(ratio: float) -> Target:
    return Target(f"at least {ratio:g}x", lambda figures: figures["ours"] >= ratio * figures["peer"])


def at_most(ratio: float) -> Target:
    return Target(f"at most {ratio:g}x", lambda figures: figures["ours"] <= ratio * figures["peer"])


def under(milliseconds: float) -> Target:
    return Target(f"under {milliseconds:g} ms", lambda figures: figures["ours"] < milliseconds)


class Case(NamedTuple):
    work: str
    against: str  # what the peer's figure is
    unit: str
    measure: Callable[[Stage], Iterable[Figures]]
    target: Target | None = None

    def run(self, name: str, stage: Stage) -> Entry:
        runs = list(self.measure(stage))
        series = {label: [run[label] for run in runs if label in run] for label in runs[0]}
        medians = {label: median(figures) for label, figures in series.items()}
        entry = {"name": name, "ours": None, "peer": None, "unit": self.unit}
        entry |= {label: _rounded(figure) for label, figure in medians.items()}
        entry |= {"work": self.work, "against": self.against, "runs": len(runs)}
        if self.target:
            entry |= {"target": self.target.text, "met": self.target.is_met(medians)}
        return entry | {"spread": {label: [_rounded(min(each)), _rounded(max(each))] for label, each in series.items()}}


def _rounded(figure: float) -> float:
    return round(figure) if abs(figure) >= 100 else float(f"{figure:.3g}")
