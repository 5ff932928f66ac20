"""A pytest plugin that gives the `sql` mark to the tests that `make test-sql` runs on other PostgreSQL versions.

They are a quick set that between them runs the package's statements. Add a test here with each new statement.
"""

import pytest

TESTS = {
    "migrations/test_alembic.py": ["test_step_by_step_equals_a_fresh_install_and_keeps_events_whole"],
    "migrations/test_claim.py": ["test_a_role_that_cannot_see_how_far_pruning_has_got_can_claim_nothing"],
    "migrations/test_locks.py": ["test_while_it_waits_for_a_handler_the_application_waits_for_nothing"],
    "migrations/test_new_server.py": [
        "test_after_logical_replication_old_and_new_events_go_out_once_and_in_order",
        "test_a_consumer_goes_on_and_parks_new_events_behind_the_old",
    ],
    "outbox/recording/test_deferred_constraints.py": [
        "test_a_commit_that_waits_for_a_foreign_key_comes_after_the_one_it_waited_for"
    ],
    "outbox/recording/test_harmless.py": ["test_serializable_writers_of_one_key_neither_wait_nor_conflict"],
    "migrations/test_upgrade.py": ["test_the_releases_roles_are_given_exactly_what_they_need_now"],
    "migrations/test_sql_function.py": [
        "test_the_documented_call_and_trigger_reach_kafka_in_order_if_they_commit",
        "test_a_delay_counts_from_the_call_and_a_deadline_from_the_due_time",
        "test_a_dedup_key_guards_across_both_even_while_the_first_is_uncommitted",
    ],
    "outbox/testing/test_testing.py": [
        "test_keys_and_business_ids_are_free_again_in_the_next_test",
        "test_a_replayed_dead_letter_is_delivered",
        "test_a_postponed_event_can_be_stepped_and_cancelled",
    ],
    "consumers/intake/test_restores.py": [
        "test_a_restore_that_brings_back_parked_external_calls_repeats_none_even_with_no_traffic_since",
        "test_a_failover_to_a_lagging_replica_makes_the_lost_effects_first_and_acts_on_no_lost_event",
    ],
    "consumers/intake/test_new_types.py": ["test_the_wait_for_a_newer_process_ends_and_the_event_is_still_read_back"],
    "consumers/messages/test_identities.py": [
        "test_a_rewind_after_ignoring_the_header_repeats_nothing_that_was_handled_under_it"
    ],
    "consumers/processing/test_calls.py": [
        "test_a_call_that_the_servers_own_limit_ends_uses_an_attempt_and_is_not_repeated_for_free"
    ],
    "consumers/dead_letters/test_dead_letters.py": [
        "test_a_replay_from_the_middle_of_a_key_waits_for_its_head_and_says_so"
    ],
    "consumers/processing/test_hangs_and_crashes.py": [
        "test_an_event_that_kills_the_process_becomes_a_dead_letter_and_its_neighbours_do_not"
    ],
    "consumers/transactions/test_one_effect.py": [
        "test_the_applications_scoped_session_joins_the_claim_and_keeps_its_listeners"
    ],
    "console/audit/test_consumers.py": ["test_retention_ahead_of_a_consumer_is_a_finding_that_a_repair_mends"],
    "console/audit/test_incidents.py": [
        "test_a_lost_tail_is_closed_only_by_a_whole_audit_of_a_topic_with_no_other_producer"
    ],
    "outbox/monitoring/test_incidents.py": [
        "test_an_incident_fails_status_until_it_is_dismissed_and_a_note_never_does"
    ],
    "console/audit/test_order.py": ["test_a_swap_of_two_commits_that_the_relay_read_in_order_is_found"],
    "console/dashboard/test_pages.py": [
        "test_many_open_pages_share_one_read",
        "test_the_relays_and_the_consumers_letters_and_keys_are_paged_as_one_list",
    ],
    "console/doctor/test_postgres.py": ["test_a_cached_or_wrapping_sequence_is_a_failure"],
    "outbox/monitoring/test_status.py": ["test_a_consumer_that_is_down_has_a_lag_and_an_age"],
    "relay/results/test_holds.py": ["test_a_deposed_relay_can_neither_hold_nor_release"],
    "relay/publishing/test_publishing.py": ["test_memory_is_bounded_whatever_the_backlog"],
    "outbox/test_cancelling.py": ["test_an_open_cancellation_holds_only_its_key_and_in_order"],
    "relay/timers/test_schedules.py": ["test_a_schedule_is_overdue_until_it_succeeds_and_when_no_relay_fires_it"],
    "outbox/test_event_status.py": [
        "test_it_all_works_asynchronously",
        "test_progress_shows_while_the_handler_runs_and_its_writes_do_not",
    ],
}


def pytest_configure(config):
    config.addinivalue_line("markers", "sql: run on the oldest and the newest PostgreSQL that we support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    wanted = {f"tests/{file}::{name}" for file, names in TESTS.items() for name in names}
    if gone := wanted - set(map(_without_parameters, items)):
        raise pytest.UsageError(f"tests/support/sql_subset.py lists tests that were not collected: {sorted(gone)}")
    for item in items:
        if _without_parameters(item) in wanted:
            item.add_marker("sql")


def _without_parameters(item):
    return item.nodeid.partition("[")[0]
