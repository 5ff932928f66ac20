-- Part of claim(): each event with its verdict, as far as reading can tell. It writes nothing.
-- With `take` it never says 'done': SERIALIZABLE handlers would conflict on a read of processed_events, so
-- claim_insert() finds that out by inserting.
-- It is one STABLE query with no SET clause, so the planner makes it part of its caller's statement. OFFSET 0 keeps
-- each EXISTS a look-up for one event, where the planner might read a whole table into a hash.
CREATE OR REPLACE FUNCTION {schema}.claim_judge(who text, given json, take boolean, released bigint[], doubted bigint[])
RETURNS TABLE (
    n bigint, id text, source text, at timestamptz, alias text, alias_source text, attempts integer, error text,
    digest bigint, verdict text
) LANGUAGE sql STABLE AS $$
    SELECT n, id, source, at, alias, alias_source, attempts, error, digest, CASE
        WHEN parked AND n <> ALL (released) THEN 'held'
        WHEN NOT parked AND EXISTS (
            SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = who AND source = e.source OFFSET 0
        ) THEN 'parked'
        WHEN NOT parked AND deadline <= statement_timestamp() THEN 'expired'
        WHEN NOT parked AND (lane = ANY (doubted) OR EXISTS (
            SELECT FROM {schema}.parked WHERE lane = e.lane AND consumer = who AND holds OFFSET 0
        )) THEN 'held'
        WHEN NOT take AND EXISTS (
            SELECT FROM (VALUES (e.id, e.source), (e.alias, e.alias_source)) AS name (id, source), LATERAL (
                SELECT FROM {schema}.processed_events
                WHERE event_id = name.id AND consumer = who AND source = name.source OFFSET 0
            ) AS found
        ) THEN 'done'
        WHEN EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id OFFSET 0) THEN 'cancelled'
        ELSE 'run'
    END
    FROM json_to_recordset(given) AS e (
        n bigint,  -- its place in `given`, from 0
        lane bigint,  -- a hash of its topic and key
        id text, source text,
        parked boolean,  -- whether it comes from the parked table, and not from Kafka
        at timestamptz,  -- when it was recorded, or due
        deadline timestamptz,
        alias text, alias_source text,  -- its business id, if the handler has dedup_by
        attempts integer, error text,  -- its failed attempts so far, and the error of the last
        digest bigint  -- of its key and value, if only an `id` header identifies it
    )
$$;
