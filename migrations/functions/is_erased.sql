-- Whether an event of this lane has been erased. An event that has a row here is erased only if it is marked so: one
-- that committed just after an erasure can have been recorded before it. Of any other, only its time can tell.
CREATE OR REPLACE FUNCTION {schema}.is_erased(its_lane bigint, its_id text, its_time timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM {schema}.erased_keys AS it WHERE lane = its_lane AND CASE
            WHEN EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = its_id AND erased_at IS NOT NULL) THEN true
            ELSE its_time <= it.erased_up_to
                AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = {schema}.as_uuid(its_id))
        END
    );
END
$$;
