"""Lengths of time are read and written alike everywhere."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.timing import duration, span_of


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("15m", 900), ("15 min", 900), ("2H", 7200), (" 7 days ", 604_800), ("1 Week", 604_800), ("250 ms", 0.25)],
)
def test_a_span_may_be_spelt_in_any_usual_way(text, seconds):
    assert span_of(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["3M", "3 months", "15", "min", "-1h", "1h30m"])
def test_anything_else_is_left_for_the_caller_to_refuse(text):
    assert span_of(text) is text


@given(st.floats(0.001, 1e9))
def test_what_is_written_can_be_read_back(seconds):
    assert span_of(duration(seconds)).total_seconds() == pytest.approx(seconds, rel=0.06)
