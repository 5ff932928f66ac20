-- Unqueues an event that its own transaction has cancelled. An event is queued only at COMMIT, in two steps: see
-- stamp_event(). The withdrawal takes the same two, so that queue_event() comes to it after the event.
CREATE OR REPLACE FUNCTION {schema}.withdraw_own() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.unstamped (event_id, is_withdrawal) VALUES (NEW.event_id::uuid, true);
    RETURN NULL;
END
$$;
