-- Unqueues an event that its own transaction has cancelled. An event is queued only at COMMIT, by stamp_event(), so
-- this runs at COMMIT too, after that and before any other transaction can see the queued row.
CREATE OR REPLACE FUNCTION {schema}.withdraw_own() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM {schema}.scheduled WHERE event_id = NEW.event_id::uuid;
    IF NOT FOUND THEN
        DELETE FROM {schema}.pending
        WHERE stamp = (SELECT {schema}.pending_stamp(NEW.event_id::uuid, 0)) AND event_id = NEW.event_id::uuid;
    END IF;
    RETURN NULL;
END
$$;
