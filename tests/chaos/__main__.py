"""The long run: `make chaos`."""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.chaos import faults, trial
from tests.chaos.system import new_system

PROTOCOLS = ("classic", "consumer")
FAULTS = faults.COMMON * 4 + faults.RARE
LOAD = replace(
    trial.MIXED,
    rate=1500,
    keys=1250,
    per_transaction=25,
    topics={"single": 0.06, "bulk": 0.9, "calls": 0.04},
    behaviours={"good": 0.998, "flaky": 0.001, "postponed": 0.0004, "bug": 0.0003, "permanent": 0.0003},
)

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description="Half runs under each group protocol.")
parser.add_argument("--events", type=int, default=1_000_000, help="the least to commit")
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
asked = parser.parse_args()

figures, broken = Counter(), Counter()
for protocol in PROTOCOLS:
    folder, seed = Path(tempfile.mkdtemp(prefix="outbox-chaos-")), f"{asked.seed}/{protocol}"
    print(f"Under the {protocol} protocol. The services' logs are in {folder}.", flush=True)
    schedule = trial.shuffled(FAULTS, -(-asked.faults // len(PROTOCOLS)), seed)
    with new_system(folder, protocol) as started:
        found = trial.run(started, LOAD, schedule, seed=seed, events=-(-asked.events // len(PROTOCOLS)))
    figures, broken = figures + found[0], broken + found[1]

for name, number in (figures + broken).items():
    print(f"{name:<52}{number:>10,}")
print(
    "A promise was broken."
    if broken
    else "Every event was applied once and in order, or is visibly parked or reported."
)
raise SystemExit(bool(broken))
