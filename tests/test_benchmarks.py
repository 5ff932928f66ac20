"""The benchmarks run only by hand, so nothing else would notice that a change has broken their imports."""

import subprocess
import sys

from tests.support.running import ROOT


def test_the_benchmarks_load_and_list_their_cases():
    shown = subprocess.check_output([sys.executable, "-m", "benchmarks", "--help"], cwd=ROOT, text=True, timeout=60)
    assert "drain_hot_key" in shown
