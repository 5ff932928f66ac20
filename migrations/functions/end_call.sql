-- Notes when a handler's call ended. It runs at COMMIT, so that the consumer needs no round trip for it.
CREATE OR REPLACE FUNCTION {schema}.end_call() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- An UPDATE would read the table, and so make SERIALIZABLE handlers conflict.
    INSERT INTO {schema}.calls (id) VALUES (NEW.id) ON CONFLICT (id) DO UPDATE SET ended_at = clock_timestamp();
    RETURN NULL;
END
$$;
