import argparse
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from benchmarks import (
    consuming,
    delays,
    django_handler,
    draining,
    effects,
    idling,
    latencies,
    operating,
    overheads,
    paths,
    recording,
    replaying,
    report,
    scaling,
    writers,
)
from benchmarks.stage import POSTGRES, Stage
from outbox.console.sandbox import sandbox
from tests.support.running import ROOT

MAIN = draining.CASES | latencies.CASES | idling.CASES | recording.CASES | consuming.CASES
MAIN |= django_handler.CASES | effects.CASES | delays.CASES | scaling.CASES
EXTRAS = recording.EXTRAS | writers.EXTRAS | paths.EXTRAS | delays.EXTRAS | replaying.EXTRAS
EXTRAS |= idling.EXTRAS | overheads.EXTRAS | operating.EXTRAS
CASES = MAIN | EXTRAS
ONLY_BY_NAME = {"audit_all"}
RESULTS, EXTRA_RESULTS = Path(__file__).with_name("results.json"), Path(__file__).with_name("extras.json")
CHART = ROOT / "docs" / "performance.svg"
ENOUGH_RUNS = 3


def parse() -> argparse.Namespace:
    saving = f"With {ENOUGH_RUNS} runs or more at scale 1, each case replaces its entry in results.json or extras.json."
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=saving)
    parser.add_argument("names", nargs="*", help=f"by default {', '.join(MAIN)}")
    parser.add_argument("--extras", action="store_true", help=f"run {', '.join(EXTRAS)} (audit_all only if named)")
    parser.add_argument("--all", action="store_true", help="run both groups, which then share their 10M events")
    parser.add_argument("--runs", type=int, default=ENOUGH_RUNS)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of events")
    parser.add_argument("--report", action="store_true", help="only print the saved tables and draw the chart")
    asked = parser.parse_args()
    if unknown := set(asked.names) - CASES.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    if asked.runs < 1 or not 0 < asked.scale <= 100:
        parser.error("--runs must be 1 or more, and --scale above 0 and at most 100")
    return asked


def measure(names: list[str], stage: Stage, *, save: bool) -> list[str]:
    """Return the cases that failed. One of those does not waste the others."""
    void = []
    for name in names:
        started = time.monotonic()
        try:
            entry = CASES[name].run(name, stage)
        except Exception:
            traceback.print_exc()
            void.append(name)
            continue
        print(f"{report.row(entry)} {report.other_figures(entry)} [{time.monotonic() - started:.0f} s]", flush=True)
        if save:
            report.save(RESULTS if name in MAIN else EXTRA_RESULTS, entry, CASES)
    return void


def publish() -> None:
    CHART.write_text(report.chart(report.load(RESULTS)))
    for entries in filter(None, map(report.load, (RESULTS, EXTRA_RESULTS))):
        print(f"\n{report.table(entries)}")


def main() -> None:
    asked = parse()
    if asked.report:
        publish()
        return
    group = CASES if asked.all else EXTRAS if asked.extras else {} if asked.names else MAIN
    chosen = {*asked.names, *(group.keys() - ONLY_BY_NAME)}
    save = asked.scale == 1 and asked.runs >= ENOUGH_RUNS
    with sandbox(real_broker=True, postgres_settings=POSTGRES) as services, ExitStack() as kept:
        stage = Stage(services, chosen, asked.runs, asked.scale, kept)
        void = measure([name for name in CASES if name in chosen], stage, save=save)
    if save:
        publish()
    if void:
        raise SystemExit(f"No figure for {', '.join(void)}.")


if __name__ == "__main__":
    main()
