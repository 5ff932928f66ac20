-- Fails a consumer's transaction if the database is not the one from which the consumer read its positions.
CREATE OR REPLACE FUNCTION {schema}.require_instance(expected text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF expected <> {schema}.instance() THEN
        RAISE SQLSTATE 'OB001' USING MESSAGE = 'The database has restarted, failed over or been restored.';
    END IF;
END
$$;
