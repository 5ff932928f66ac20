"""The statements that a consumer makes for the controls, on each driver and framework."""

from contextlib import closing

import pytest

from outbox.consumers import controls
from tests.consumers.controls.support import run_up_to
from tests.consumers.forms.forms import FORMS


@pytest.mark.parametrize("form", [pytest.param(it, marks=pytest.mark.long if it != "asyncpg" else ()) for it in FORMS])
def test_start_rename_and_again(rig, form):
    def run(name, offset):
        consumer = made.consumer(name, start="now")
        handler = made.handler(lambda event, db: db.write(event.data))
        consumer.handler(rig.topic, dedup_by=lambda event: event.data)(handler)
        run_up_to(rig, offset, consumer)

    with closing(FORMS[form](rig.settings)) as made:
        rig.send("a1")
        run(rig.name, 1)
        controls.rename(rig.name, "new")
        for _ in range(2):
            controls.seek("new", topic=rig.topic, to="earliest", again=True)
            run("new", 1)
    assert rig.effects() == ["a1", "a1"]
