-- Says what the consumer `who` is to do with each of the `given` events, in their order:
--   run        call the handler. With `take`, the event is now claimed, and no longer parked, in this transaction
--   cancelled  the same, but without calling the handler
--   done       it has been processed
--   parked     it is another copy of a parked event
--   held       it must wait for an earlier event of its key or for its next attempt, or its row may have been pruned,
--              or it is erased. The consumer then parks it
--   expired    its deadline has passed
--
-- To claim an event is to insert its row in processed_events, which then commits or rolls back with the handler's
-- writes. A second process that claims the same event waits for that. lock_timeout ends the wait, so it can turn to
-- other keys.
--
-- `given` is an array of objects, whose fields claim_judge() lists. `oldest` is the earliest of their times, and
-- `any_parked` says whether any comes from the parked table. With those two, the usual call parses `given` only once.
-- The other SET clauses hold for every claim_ function that this calls. The tables swing between empty and huge faster
-- than their statistics do, so the planner is given no choice but the indexes, and plans each statement once.
CREATE OR REPLACE FUNCTION {schema}.claim(
    who text, given json, take boolean, timeout_ms integer, oldest timestamptz, any_parked boolean
) RETURNS text[] LANGUAGE plpgsql
SET lock_timeout = '250ms' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    -- Reading the sequence locks it until the transaction ends. A migration relies on that to wait for the running
    -- handlers and keep new ones out, so this must come before any table is used.
    pruning bigint := pg_sequence_last_value('{schema}.pruning_up_to');
    released bigint[] := '{}';
    doubted bigint[] := '{}';
    verdicts text[];
    nothing text;  -- an assignment calls a function without starting the executor, which PERFORM would do
BEGIN
    -- Null means that nothing was ever pruned. But PostgreSQL 18 also gives null to a role that may not read the
    -- sequence.
    IF pruning IS NULL AND NOT has_sequence_privilege('{schema}.pruning_up_to', 'SELECT, USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for sequence pruning_up_to';
    END IF;
    nothing := {schema}.claim_set_limits(timeout_ms);

    IF any_parked THEN
        released := {schema}.claim_release_parked(who, given, take);
    END IF;
    IF oldest <= to_timestamp(pruning / 1000.0)
        OR oldest <= (SELECT greatest(pruned_up_to, erased_up_to) FROM {schema}.consumers WHERE name = who)
    THEN
        doubted := {schema}.claim_doubted_lanes(who, given, to_timestamp(pruning / 1000.0));
    END IF;

    IF take THEN
        verdicts := {schema}.claim_insert(who, given, released, doubted);
        IF 'expired' = ANY (verdicts) THEN
            nothing := {schema}.claim_undo_expired(who, given, verdicts);
        END IF;
    ELSE
        SELECT array_agg(verdict ORDER BY n) INTO verdicts
        FROM {schema}.claim_judge(who, given, false, released, doubted);
    END IF;

    -- If pruning reached these events after `doubted` was worked out, their rows may have gone before we looked for
    -- them.
    IF pruning IS DISTINCT FROM pg_sequence_last_value('{schema}.pruning_up_to') THEN
        IF oldest <= to_timestamp(pg_sequence_last_value('{schema}.pruning_up_to') / 1000.0) THEN
            RAISE serialization_failure USING MESSAGE = 'Pruning has reached these events. Ask again.';
        END IF;
    END IF;
    RETURN verdicts;
END
$$;
