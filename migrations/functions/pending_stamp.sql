-- An event's stamp, if it is pending with a stamp over `above`. The table has no index on the id, because every event
-- would pay for one. So this searches from the newest row backwards, where an event that is being cancelled usually is.
CREATE OR REPLACE FUNCTION {schema}.pending_stamp(wanted uuid, above bigint) RETURNS bigint
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT stamp FROM {schema}.pending WHERE stamp > above AND event_id = wanted ORDER BY stamp DESC LIMIT 1
$$;
