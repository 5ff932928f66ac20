-- Of some events that an earlier instance of this database published, those whose transactions it has lost.
-- Their rows are missing, and they are too new to have been pruned and too old to come from a copy that runs beside it.
CREATE OR REPLACE FUNCTION {schema}.lost_events(ids uuid[], recorded timestamptz[]) RETURNS SETOF uuid
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT given.id FROM unnest(ids, recorded) AS given (id, recorded_at), {schema}.origin
    WHERE given.recorded_at > pruned_up_to AND given.recorded_at < instance_since
      AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = given.id)
$$;
