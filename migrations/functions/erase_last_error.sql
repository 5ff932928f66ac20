-- Runs when an erased event leaves the parked table. If a retry of an @external call was running during the erasure and
-- has succeeded, its process has just stored the error of the attempt before, which it had in memory.
CREATE OR REPLACE FUNCTION {schema}.erase_last_error() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE {schema}.processed_events SET error = NULL
    WHERE event_id = OLD.event_id AND consumer = OLD.consumer AND source = OLD.source AND error IS NOT NULL;
    RETURN NULL;
END
$$;
