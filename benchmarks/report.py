"""The results as files, as the rows of a Markdown table, and as a chart."""

import json
import math
from collections.abc import Iterable
from html import escape
from pathlib import Path

from benchmarks.case import Entry

HEADING = "| Name | Work | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|---|"
SUFFIXES = {"events/s": "/s", "transactions/s": "/s", "statements/s": "/s", "% of a core": "% of a core"}
RIVALS = ("FastStream", "Django", "Debezium", "textbook", "serial")

# Each colour has a contrast of over 3.5 to 1 with both white and a dark page.
INK, AHEAD, BEHIND = "#7a828c", "#2f81d7", "#d0661b"
WIDTH, LEFT, RIGHT, ROW, TOP = 720, 290, 60, 24, 34


def load(path: Path) -> list[Entry]:
    return json.loads(path.read_text()) if path.exists() else []


def save(path: Path, entry: Entry, order: Iterable[str]) -> None:
    """Replace one entry, and keep the others."""
    entries = {each["name"]: each for each in [*load(path), entry]}
    path.write_text(json.dumps([entries[name] for name in order if name in entries], indent=2) + "\n")


def table(entries: list[Entry]) -> str:
    return "\n".join([HEADING, *map(row, entries)])


def row(entry: Entry) -> str:
    ours, peer, ratio, target = _figure(entry, "ours"), "", "", ""
    if entry["peer"]:
        peer, ratio = f"{entry['against']}: {_figure(entry, 'peer')}", _times(entry["ours"] / entry["peer"])
    if "debezium_defaults" in entry:
        peer += f"; on defaults: {_figure(entry, 'debezium_defaults')}"
    if "target" in entry:
        target = f"{entry['target']}, {'met' if entry['met'] else 'missed'}"
    return "| " + " | ".join([f"`{entry['name']}`", entry["work"], ours, peer, ratio, target]) + " |"


def other_figures(entry: Entry) -> str:
    others = [label for label in entry["spread"] if label not in ("ours", "peer", "debezium_defaults")]
    return ", ".join(f"{label} {entry[label]:,}" for label in others)


def chart(entries: list[Entry]) -> str:
    """How many times better than its peer each case is, on a logarithmic axis. Cases against ourselves are left out."""
    bars = [(each, _advantage(each)) for each in entries if any(rival in each["against"] for rival in RIVALS)]
    bars = [(entry, advantage) for entry, advantage in bars if advantage > 0]  # noise can make an added time negative
    powers = [0, *(math.log2(advantage) for _, advantage in bars)]
    low, high, bottom = math.floor(min(powers)), math.ceil(max(*powers, 1)), TOP + ROW * len(bars)

    def x(times: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(times) - low) / (high - low), 1)

    parts = [_text(WIDTH / 2, 16, "Times better than the peer: more events a second, less time or less memory")]
    for times in (2**power for power in range(low, high + 1)):
        opacity = 1 if times == 1 else 0.25
        parts.append(f'<path d="M{x(times)} {TOP - 6}V{bottom}" stroke="{INK}" stroke-opacity="{opacity}"/>')
        parts.append(_text(x(times), bottom + 16, f"{times:g}x"))
    for place, (entry, advantage) in enumerate(bars):
        y, (start, end) = TOP + ROW * place, sorted((x(1), x(advantage)))
        colour = AHEAD if advantage >= 1 else BEHIND
        parts.append(f'<path d="M{start} {y}H{end}v15H{start}z" fill="{colour}"/>')
        parts.append(_text(LEFT - 10, y + 12, f"{entry['name']}, against {entry['against']}", "end"))
        parts.append(_text(end + 5, y + 12, _times(advantage), "start"))
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _advantage(entry: Entry) -> float:
    ratio = entry["ours"] / entry["peer"]
    return ratio if entry["unit"].endswith("/s") else 1 / ratio


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'


def _figure(entry: Entry, label: str) -> str:
    low, high = entry["spread"][label]
    figure = _number(entry[label]) + SUFFIXES.get(entry["unit"], f" {entry['unit']}")
    return figure if low == high else f"{figure} ({_number(low)} to {_number(high)})"


def _number(figure: float) -> str:
    return f"{float(f'{figure:.3g}'):,.10g}"


def _times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2f}x"
