-- Takes these rows out of the `sent` view, and returns those that no other transaction had taken first.
-- Batches are locked in one order, so that two callers cannot deadlock.
CREATE OR REPLACE FUNCTION {schema}.unmark(entries {schema}.sent[]) RETURNS TABLE (event_id uuid, sent_at timestamptz)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT id, batch.sent_at
    FROM (
        SELECT sent_at, first_id, array_agg(event_id) AS ids FROM unnest(entries) GROUP BY 1, 2 ORDER BY 1, 2
    ) AS batch, {schema}.unmark_batch(batch.sent_at, first_id, ids) AS id;

    -- A relay that was written for version 2 of the schema prunes through this function, with entries that have no
    -- stamp. It then deletes the events and knows nothing of the watermark on which lost_events() relies, so that is
    -- raised here.
    UPDATE {schema}.origin SET pruned_up_to = latest
    FROM (SELECT max(sent_at) AS latest FROM unnest(entries) WHERE stamp IS NULL) AS pruned WHERE pruned_up_to < latest;
END
$$;
