-- Part of claim(): inserts a row in processed_events for each event that need not wait, and returns the final verdicts.
-- An event whose row is there already is 'done'. So is one whose business id (`alias`), which has a row of its own, is.
-- An expired event is inserted too, until claim_undo_expired(). A call that began before the deadline may still be
-- running in another process, and the insert waits for it, so that later events of the key cannot overtake that call.
CREATE OR REPLACE FUNCTION {schema}.claim_insert(who text, given json, released bigint[], doubted bigint[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    this_call bigint := {schema}.next_call_id();
    verdicts text[];
    sole record;
BEGIN
    -- Most calls have one event, which is to run and has no business id. Just to start the general statement below
    -- would add a tenth to the CPU time that the server spends on a small handler's transaction.
    IF json_array_length(given) = 1 THEN
        SELECT * INTO sole FROM {schema}.claim_judge(who, given, true, released, doubted);
        IF sole.verdict = 'run' AND sole.alias IS NULL THEN
            INSERT INTO {schema}.processed_events
                (event_id, consumer, source, event_time, digest, cancelled, attempts, error, call_id)
            VALUES (sole.id, who, sole.source, sole.at, sole.digest, false, coalesce(sole.attempts, 0) + 1, sole.error,
                    this_call)
            ON CONFLICT DO NOTHING;
            IF NOT FOUND THEN
                RETURN '{done}';
            END IF;
            INSERT INTO {schema}.calls (id) VALUES (this_call);
            RETURN '{run}';
        END IF;
    END IF;

    WITH judged AS MATERIALIZED (
        SELECT * FROM {schema}.claim_judge(who, given, true, released, doubted)
    ), claimed AS (
        INSERT INTO {schema}.processed_events
            (event_id, consumer, source, event_time, digest, cancelled, attempts, error, call_id)
        SELECT name.id, who, name.source, name.at, name.digest, verdict = 'cancelled',
               coalesce(attempts, 0) + (verdict = 'run')::integer, error, CASE WHEN verdict = 'run' THEN this_call END
        FROM judged, LATERAL (
            VALUES (id, source, at, digest), (CASE WHEN verdict = 'run' THEN alias END, alias_source, NULL, NULL)
        ) AS name (id, source, at, digest)
        WHERE verdict IN ('run', 'cancelled', 'expired') AND name.id IS NOT NULL
        ON CONFLICT DO NOTHING
        RETURNING source || E'\n' || event_id AS name
    )
    SELECT array_agg(CASE
        WHEN verdict NOT IN ('run', 'cancelled', 'expired') THEN verdict
        WHEN source || E'\n' || id NOT IN (SELECT name FROM claimed) THEN 'done'
        WHEN verdict <> 'run' THEN verdict
        WHEN alias IS NOT NULL AND alias_source || E'\n' || alias NOT IN (SELECT name FROM claimed) THEN 'done'
        ELSE 'run'
    END ORDER BY n) INTO verdicts FROM judged;

    IF 'run' = ANY (verdicts) THEN
        INSERT INTO {schema}.calls (id) VALUES (this_call);
    END IF;
    RETURN verdicts;
END
$$;
