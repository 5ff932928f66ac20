-- Of some events that carry this database's id and another instance, those whose transactions it has lost: their rows
-- are missing, they are too new to have been pruned, and they were recorded before the present instance began.
--
-- A copy of this database has the same id, and may be running beside it. Its events are missing here too. One that was
-- recorded well after the present instance began shows that, and from then on only our own earlier instances count.
CREATE OR REPLACE FUNCTION {schema}.lost_events(ids uuid[], recorded timestamptz[], instances text[]) RETURNS SETOF uuid
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    WITH missing AS (
        SELECT given.* FROM unnest(ids, recorded, instances) AS given (id, recorded_at, instance), {schema}.origin
        WHERE given.recorded_at > pruned_up_to AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = given.id)
    ), of_a_copy AS (
        SELECT missing.instance FROM missing, {schema}.origin WHERE recorded_at > instance_since + interval '10 minutes'
    ), noted AS (
        UPDATE {schema}.origin
        SET has_copy = true, earlier_instances = ARRAY(SELECT unnest(earlier_instances) EXCEPT TABLE of_a_copy)
        WHERE EXISTS (TABLE of_a_copy) AND (NOT has_copy OR earlier_instances && ARRAY(TABLE of_a_copy))
    )
    SELECT id FROM missing, {schema}.origin
    WHERE recorded_at < instance_since AND (NOT has_copy OR missing.instance = ANY (earlier_instances))
$$;
