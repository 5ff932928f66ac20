-- Keeps the message of a progress report only for an event that has a row here and is not erased. A call can outlast an
-- erasure. And for an event with no row, status() cannot show the message, and no erasure could find it by its key.
CREATE OR REPLACE FUNCTION {schema}.erase_progress() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- An erasure has this table lock until it commits, so either it sees this report, or the look-ups below see it.
    LOCK TABLE {schema}.erased_keys IN ROW SHARE MODE;
    IF NOT EXISTS (SELECT FROM {schema}.events WHERE id = {schema}.as_uuid(NEW.event_id))
        OR EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = NEW.event_id AND erased_at IS NOT NULL)
    THEN
        NEW.message := NULL;
    END IF;
    RETURN NEW;
END
$$;
