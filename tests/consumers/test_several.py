"""`outbox consume A B`: one process, one event loop and one metrics port, which end together."""

from collections import Counter

import pytest

from outbox import ConfigurationError
from outbox.consumers.running import run_together
from tests.consumers.rig import writer
from tests.support.operating import value
from tests.support.waiting import wait_until

TARGETS = [f"tests.consumers.several:{name}" for name in ("first", "second", "plain")]


@pytest.mark.parametrize("ending", ["failure", pytest.param("signal", marks=pytest.mark.long)])
def test_they_share_a_loop_and_a_port_and_stop_cleanly_together(rig, spawn, port, ending):
    process = spawn("consume", *TARGETS, "--metrics-port", str(port), NAME=rig.name, TOPIC=rig.topic)
    rig.send("a1", type="usual")
    effects = rig.wait_for_effects(3)
    assert sorted(Counter(effects).values()) == [1, 2]  # the async ones name the same loop

    names = [f"{rig.name}-{suffix}" for suffix in (1, 2, "plain")]
    wait_until(lambda: port.probe("/readyz") == 200)
    wait_until(
        lambda: all(port.metric("outbox_consumer_events_total", consumer=it, outcome="processed") for it in names)
    )
    page = port.scrape()
    assert all(value(page, "outbox_consumer_processes", consumer=name) == 1 for name in names)
    series = [line if line.startswith("#") else line.rpartition(" ")[0] for line in page.splitlines()]
    assert len(series) == len(set(series))  # Prometheus refuses a page that repeats one

    if ending == "failure":
        rig.send("hang1", type="hang")
    else:
        process.terminate()
    assert process.wait(60) == (ending == "failure")
    assert (f"Consumer '{rig.name}-plain' has failed" in process.log) == (ending == "failure")
    assert len(rig.effects("hang")) == 2 * (ending == "failure")
    assert rig.sql("SELECT stopped FROM outbox.processes") == [(True,)] * 3
    assert "Traceback" not in process.log


def test_one_name_twice_is_refused(rig):
    with pytest.raises(ConfigurationError, match="given twice"):
        run_together([writer(rig), writer(rig)])
