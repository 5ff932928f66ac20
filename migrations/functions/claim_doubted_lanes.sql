-- Part of claim(): the lanes of the events that are too old to be claimed safely, or are erased.
-- A claim finds a copy by the failure of its insert, and the insert succeeds if the first copy's row has been pruned.
-- Pruning raises consumers.pruned_up_to as it deletes, so one snapshot shows either the row or the watermark above it.
-- An event is doubted if it is not above that watermark, or if it has a row that pruning may be deleting now.
-- Events after `pruning_up_to` are spared the read of processed_events, on which SERIALIZABLE handlers would conflict.
CREATE OR REPLACE FUNCTION {schema}.claim_doubted_lanes(who text, given json, pruning_up_to timestamptz)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT lane
        FROM json_to_recordset(given) AS e (lane bigint, id text, source text, parked boolean, at timestamptz)
        WHERE NOT parked AND (
            at <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = who)
            OR at <= (SELECT erased_up_to FROM {schema}.consumers WHERE name = who)
                AND EXISTS (SELECT FROM {schema}.erased_keys WHERE lane = e.lane OFFSET 0)
                AND {schema}.is_erased(lane, id, at)
            OR at <= pruning_up_to AND EXISTS (
                SELECT FROM {schema}.processed_events WHERE event_id = e.id AND consumer = who AND source = e.source
                UNION ALL
                SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = who AND source = e.source
                OFFSET 0  -- keeps this a look-up for each event, where the planner might read a whole table into a hash
            )
        )
    );
END
$$;
