-- An id that no row of `calls` has, even if the rows were copied from another server.
CREATE OR REPLACE FUNCTION {schema}.next_call_id() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    drawn bigint := nextval('{schema}.call_ids');
BEGIN
    -- A session draws a hundred ids at a time, so it may have low ones left after another has advanced the sequence.
    WHILE drawn < {schema}.sequence_floor() LOOP
        PERFORM {schema}.advance_sequences();
        drawn := nextval('{schema}.call_ids');
    END LOOP;
    RETURN drawn;
END
$$;
