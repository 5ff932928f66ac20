-- Queues a new event, and gives it its stamp: its place in commit order. It runs at COMMIT, when the transaction has
-- all its row locks, so of two transactions that changed the same row, the later gets the higher stamp.
-- It reads no table, because SERIALIZABLE writers would conflict on what it read.
CREATE OR REPLACE FUNCTION {schema}.stamp_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bytes integer := coalesce(octet_length(NEW.payload), 0) + coalesce(octet_length(NEW.key), 0)
        + coalesce(octet_length(NEW.headers::text), 0) + octet_length(NEW.type);
BEGIN
    IF NEW.due_at IS NULL THEN
        INSERT INTO {schema}.pending (stamp, event_id, size, topic)
        VALUES (nextval('{schema}.stamps'), NEW.id, bytes, NEW.topic);
    ELSE
        INSERT INTO {schema}.scheduled (stamp, event_id, size, topic, due_at)
        VALUES (nextval('{schema}.stamps'), NEW.id, bytes, NEW.topic, greatest(NEW.due_at, clock_timestamp()));
    END IF;
    -- Commits that notify queue on one server-wide lock, so notify only a relay that sleeps. A transaction that has
    -- notified cannot be prepared, so never do it on a server that allows two-phase commit. The relay then polls.
    -- PL/pgSQL sets up each expression that it reaches once in every transaction. asleep_until is 0 while the relay is
    -- awake, so the outer test spares a busy application the long inner one.
    IF pg_sequence_last_value('{schema}.asleep_until') > 0 THEN
        IF pg_sequence_last_value('{schema}.asleep_until') > date_part('epoch', clock_timestamp()) * 1000
            AND current_setting('max_prepared_transactions') = '0'
        THEN
            PERFORM pg_notify(TG_TABLE_SCHEMA, '');
        END IF;
    END IF;
    RETURN NEW;  -- the value is ignored, and NULL would be one more expression to set up
END
$$;
