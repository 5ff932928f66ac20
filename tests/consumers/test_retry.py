"""`decide`, over random failures and over whole histories of them."""

from hypothesis import given
from hypothesis import strategies as st

from outbox.consumers import PermanentError, RetryLater, RetryPolicy
from outbox.consumers.retry import FREE_PROBES, FREE_RETRIES, Again, Dead, FailedCall, History, Park, Split, decide
from outbox.schema_registry import RegistryUnavailableError

POLICY = RetryPolicy(attempts=3)
ERRORS = st.sampled_from([ValueError(), PermanentError(), RetryLater(7)])
FAILURES = st.builds(FailedCall, ERRORS, st.just(POLICY), st.sampled_from([1, 1, 2, 500]), st.booleans(), st.booleans())
HISTORIES = st.builds(History, st.integers(0, 2), st.integers(0, FREE_RETRIES), st.integers(0, FREE_PROBES))


@given(FAILURES, HISTORIES, st.booleans(), st.booleans())
def test_only_a_lone_event_of_our_own_partition_is_blamed_and_for_one_attempt(failure, history, breaker_open, revoked):
    decision = decide(failure, history, breaker_open=breaker_open, revoked=revoked)
    assert decision == decide(failure, history, breaker_open=breaker_open, revoked=revoked)
    if isinstance(decision, Again | Split):
        assert decision.history.attempts == history.attempts if isinstance(decision, Again) else failure.events > 1
        return
    assert (failure.events, revoked) == (1, False)
    if isinstance(failure.error, RetryLater):
        assert (decision, decision.wait(POLICY)) == (Park(history.attempts, 7), 7)
    else:
        is_last = isinstance(failure.error, PermanentError) or history.attempts == POLICY.attempts - 1
        assert decision == (Dead if is_last else Park)(history.attempts + 1)


@given(FAILURES, HISTORIES, st.booleans())
def test_an_outage_uses_no_attempt_but_a_handlers_own_verdict_always_stands(failure, history, breaker_open):
    failure = failure._replace(events=1)
    decision = decide(failure, history, breaker_open=breaker_open, revoked=False)
    excused_by_database = failure.is_databases_fault and history.free_retries < FREE_RETRIES
    excused_by_breaker = breaker_open and history.failed_probes + failure.was_probe <= FREE_PROBES
    is_excused = isinstance(failure.error, ValueError) and (excused_by_database or excused_by_breaker)
    assert isinstance(decision, Again) == is_excused


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=60, max_size=60))
def test_an_event_that_always_fails_is_dead_after_a_bounded_number_of_calls(conditions):
    history, decisions = History(), []
    for is_databases_fault, breaker_open in conditions[: POLICY.attempts * (FREE_RETRIES + FREE_PROBES + 1)]:
        failure = FailedCall(ValueError(), POLICY, 1, is_databases_fault, was_probe=breaker_open)
        decisions.append(decision := decide(failure, history, breaker_open=breaker_open, revoked=False))
        if isinstance(decision, Dead):
            break
        history = decision.history if isinstance(decision, Again) else History(decision.attempts)
    assert [each for each in decisions if not isinstance(each, Again)] == [Park(1), Park(2), Dead(3)]


@given(FAILURES, HISTORIES, st.booleans(), st.booleans())
def test_a_registry_outage_never_uses_an_attempt_or_a_probe(failure, history, breaker_open, revoked):
    failure = failure._replace(error=RegistryUnavailableError(), events=1, policy=RetryPolicy(initial=3600))
    decision = decide(failure, history, breaker_open=breaker_open, revoked=revoked)
    if isinstance(decision, Again):
        assert (decision.history.attempts, decision.history.failed_probes) == (history.attempts, history.failed_probes)
    else:
        assert decision == Park(history.attempts, 5)
