import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks import consuming, delays, draining
from benchmarks.stage import Case, Stage
from outbox.console.sandbox import sandbox

CASES: dict[str, Case] = draining.CASES | consuming.CASES | delays.CASES
RESULTS = Path(__file__).with_name("results.json")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="A full run rewrites results.json.")
parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--scale", type=float, default=1, help="multiplies the number of events")
asked = parser.parse_args()
if unknown := set(asked.names) - CASES.keys():
    parser.error(f"there is no benchmark {min(unknown)}")


def spread(figures: tuple[float, ...]) -> str:
    return f"{median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


results = []
with sandbox(real_broker=True) as services:
    stage = Stage(services, asked.runs, asked.scale)
    for name in asked.names or CASES:
        case = CASES[name]
        our_runs, peer_runs = zip(*case.measure(stage), strict=True)
        ours, peer = median(our_runs), median(peer_runs)
        verdict = f"the target, {case.target}, is {'met' if case.is_met(ours, peer) else 'MISSED'}"
        print(f"{name}, {case.unit}: {spread(our_runs)} against {spread(peer_runs)}, or {ours / peer:.1f}x; {verdict}")
        results.append({"name": name, "ours": round(ours), "peer": round(peer), "unit": case.unit})
if not asked.names and asked.scale == 1:
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")
