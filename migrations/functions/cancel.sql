-- Asks that an event not be handled, and returns whether it will never be published. The request is stored either way,
-- so that consumers skip an event that has reached Kafka.
CREATE OR REPLACE FUNCTION {schema}.cancel(wanted uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ours bigint := pg_current_xact_id()::text::bigint;
    is_own boolean;
    is_withdrawn boolean;
BEGIN
    -- A row that we can see although its writer has not ended was written by this transaction or one of its savepoints.
    -- xmin has only the low 32 bits of the writer's id, so the whole id is rebuilt from how much `later` than ours it
    -- is.
    SELECT CASE WHEN recorded_at = now() AND later < 2 ^ 31
        THEN pg_xact_status((ours + later)::text::xid8) = 'in progress' ELSE false END
    INTO is_own FROM {schema}.events, LATERAL (SELECT (xmin::text::bigint - ours) & 4294967295 AS later) AS writer
    WHERE id = wanted;
    is_own := is_own IS TRUE;  -- an event that this snapshot does not show may exist, so the request is left anyway
    INSERT INTO {schema}.cancellations AS earlier (event_id, withdrawn, own) VALUES (wanted::text, is_own, is_own)
    ON CONFLICT (event_id) DO UPDATE SET own = earlier.own
    RETURNING withdrawn INTO is_withdrawn;
    IF NOT is_withdrawn THEN
        is_withdrawn := {schema}.withdraw(wanted);
        UPDATE {schema}.cancellations SET withdrawn = true WHERE is_withdrawn AND event_id = wanted::text;
    END IF;
    RETURN is_withdrawn;
END
$$;
