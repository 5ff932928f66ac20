import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks import consuming, draining
from benchmarks.stage import Case, Stage
from outbox.console.sandbox import sandbox

CASES: dict[str, Case] = draining.CASES | consuming.CASES
RESULTS = Path(__file__).with_name("results.json")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="A full run rewrites results.json.")
parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--scale", type=float, default=1, help="multiplies the number of events")
asked = parser.parse_args()
if unknown := set(asked.names) - CASES.keys():
    parser.error(f"there is no benchmark {min(unknown)}")


def spread(rates: tuple[float, ...]) -> str:
    return f"{median(rates):,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f})"


results, missed = [], False
with sandbox(real_broker=True) as services:
    stage = Stage(services, asked.runs, asked.scale)
    for name in asked.names or CASES:
        ours, peer = zip(*CASES[name].measure(stage), strict=True)
        ratio, target = median(ours) / median(peer), CASES[name].target
        missed |= ratio < target
        print(f"{name}: ours {spread(ours)}, peer {spread(peer)}: {ratio:.1f}x, against a target of {target:g}x")
        results.append({"name": name, "ours": round(median(ours)), "peer": round(median(peer)), "unit": "events/s"})
if not asked.names and asked.scale == 1:
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")
if missed:
    print("A target was missed.")
