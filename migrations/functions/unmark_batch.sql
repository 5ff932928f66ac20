-- Takes these events out of one row of sent_batches, and returns those that no other transaction had taken first.
-- An event that goes leaves a null in event_ids, so that the row's other arrays stay in step. An emptied row is
-- deleted.
CREATE OR REPLACE FUNCTION {schema}.unmark_batch(batch_sent_at timestamptz, batch_first_id uuid, ids uuid[])
RETURNS SETOF uuid
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    place tid;
    had uuid[];
    kept uuid[];
BEGIN
    SELECT ctid, event_ids INTO place, had FROM {schema}.sent_batches
    WHERE sent_at = batch_sent_at AND first_id = batch_first_id FOR UPDATE;
    -- Pruning mostly takes a whole batch, in its order. Comparing each id with every other would be most of its work.
    IF had = ids THEN
        DELETE FROM {schema}.sent_batches WHERE ctid = place;
        RETURN QUERY SELECT unnest(had);
        RETURN;
    END IF;
    kept := ARRAY(SELECT CASE WHEN id <> ALL (ids) THEN id END FROM unnest(had) AS id);
    IF array_remove(kept, NULL) = '{}' THEN
        DELETE FROM {schema}.sent_batches WHERE ctid = place;
    ELSE
        UPDATE {schema}.sent_batches SET event_ids = kept WHERE ctid = place;
    END IF;
    RETURN QUERY SELECT id FROM unnest(had) AS id WHERE id = ANY (ids);
END
$$;
