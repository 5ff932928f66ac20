-- Runs before events are parked. A key's parked events run in the order of `place`, so new ones must get higher numbers
-- than those that were copied from another server.
CREATE OR REPLACE FUNCTION {schema}.advance_places() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(pg_sequence_last_value('{schema}.parked_place_seq'), 0) < {schema}.sequence_floor() THEN
        PERFORM {schema}.advance_sequences();
    END IF;
    RETURN NULL;
END
$$;
