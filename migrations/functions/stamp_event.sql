-- The first of the two steps that queue a new event at COMMIT. Deferred triggers run in the order in which they were
-- set off, so the application's deferred constraints may be still to come, and may wait for a row lock. The event's
-- stamp must be drawn after that. So this only sets off another deferred trigger, queue_event(), which runs after them.
CREATE OR REPLACE FUNCTION {schema}.stamp_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.unstamped (event_id, topic, due_at, size)
    VALUES (
        NEW.id, NEW.topic, NEW.due_at,
        coalesce(octet_length(NEW.payload), 0) + coalesce(octet_length(NEW.key), 0)
            + coalesce(octet_length(NEW.headers::text), 0) + octet_length(NEW.type)
    );
    RETURN NEW;  -- the value is ignored, and NULL would be one more expression to set up in every transaction
END
$$;
