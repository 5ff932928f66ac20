-- Part of claim(): deletes the rows that claim_insert() made for expired events, which have not been processed.
-- Copies of an event share one row. If another copy in the batch has a later deadline and is to run, the row stays.
CREATE OR REPLACE FUNCTION {schema}.claim_undo_expired(who text, given json, verdicts text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    expired record;
BEGIN
    FOR expired IN
        SELECT id, source FROM json_to_recordset(given) AS (n integer, id text, source text)
        WHERE verdicts[n + 1] IN ('run', 'cancelled', 'expired')
        GROUP BY id, source HAVING every(verdicts[n + 1] = 'expired')
    LOOP
        DELETE FROM {schema}.processed_events
        WHERE event_id = expired.id AND consumer = who AND source = expired.source;
    END LOOP;
END
$$;
