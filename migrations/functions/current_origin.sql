-- The ce_origin header of the events that are published from here now: the database's id, a dot, and its instance.
-- Its 15 characters are all the room that record()'s size limit leaves beside the other headers.
-- Pruning updates the same row, and an upsert would wait for that even with nothing to change. So it looks first.
CREATE OR REPLACE FUNCTION {schema}.current_origin() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO {schema}.origin AS known (instance)
    SELECT {schema}.instance() WHERE NOT EXISTS (SELECT FROM {schema}.origin WHERE instance = {schema}.instance())
    ON CONFLICT (only_row) DO UPDATE
    SET instance = excluded.instance, instance_since = now(),
        earlier_instances = (known.instance || known.earlier_instances)[:100]
    WHERE known.instance <> excluded.instance;
    SELECT database_id || '.' || instance FROM {schema}.origin
$$;
