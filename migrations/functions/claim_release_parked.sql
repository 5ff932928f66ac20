-- Part of claim(): of the events that come from the parked table, the numbers of those that may run, because they are
-- the first of their lane and are due. With `take` their rows are deleted, so a failed attempt's rollback parks them
-- again.
CREATE OR REPLACE FUNCTION {schema}.claim_release_parked(who text, given json, take boolean) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    retry record;
    head record;
    released bigint[] := '{}';
BEGIN
    FOR retry IN
        SELECT * FROM json_to_recordset(given) AS (n bigint, lane bigint, id text, source text, parked boolean)
        WHERE parked
    LOOP
        SELECT ctid, event_id, source, {schema}.is_due(state, next_attempt_at, deadline) AS is_due
        INTO head FROM {schema}.parked WHERE lane = retry.lane AND consumer = who AND holds
        ORDER BY place LIMIT 1 FOR UPDATE;
        IF head.event_id = retry.id AND head.source = retry.source AND head.is_due THEN
            released := released || retry.n;
            DELETE FROM {schema}.parked WHERE take AND ctid = head.ctid;
        END IF;
    END LOOP;
    RETURN released;
END
$$;
