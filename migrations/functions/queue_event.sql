-- Queues a new event, and gives it its stamp: its place in commit order. It runs at the end of COMMIT, when the
-- transaction has all its row locks, so of two transactions that locked the same row, the later gets the higher stamp.
-- To queue an event it reads no row but its own, because SERIALIZABLE writers would conflict on what it read. That is
-- why a sequential scan is ruled out, which the planner would choose for a table that is always empty.
CREATE OR REPLACE FUNCTION {schema}.queue_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    drawn bigint;
BEGIN
    DELETE FROM {schema}.unstamped WHERE ctid = NEW.ctid;

    -- SET CONSTRAINTS ALL IMMEDIATE runs both steps early. Then this one runs inside the trigger that inserted its row,
    -- or its row is from an earlier statement. The row is put back at the end of the transaction's deferred triggers.
    -- The first steps are deferred along with it, so that later events and withdrawals stay behind it.
    IF pg_trigger_depth() > 1 OR NEW.inserted_at <> statement_timestamp() THEN
        -- A statement that names our trigger does want the stamps now: outbox.testing reads events before any COMMIT.
        IF (current_query() ~ '^SET CONSTRAINTS [^;]+\.stamp_at_commit[^;]* IMMEDIATE') IS NOT TRUE THEN
            SET CONSTRAINTS {schema}.stamp_at_commit, {schema}.withdraw_at_commit DEFERRED;
            INSERT INTO {schema}.unstamped (event_id, topic, due_at, size, is_withdrawal)
            VALUES (NEW.event_id, NEW.topic, NEW.due_at, NEW.size, NEW.is_withdrawal);
            RETURN NEW;
        END IF;
    END IF;

    IF NEW.is_withdrawal THEN
        DELETE FROM {schema}.scheduled WHERE event_id = NEW.event_id;
        IF NOT FOUND THEN
            DELETE FROM {schema}.pending
            WHERE stamp = (SELECT {schema}.pending_stamp(NEW.event_id, 0)) AND event_id = NEW.event_id;
        END IF;
        RETURN NEW;
    END IF;

    -- This commit will be visible before it is on disk. A relay that has seen its stamp will see the flag too.
    IF current_setting('synchronous_commit') = 'off' THEN
        IF pg_sequence_last_value('{schema}.has_async_commits') IS DISTINCT FROM 1 THEN
            PERFORM setval('{schema}.has_async_commits', 1);
        END IF;
    END IF;

    drawn := nextval('{schema}.stamps');
    IF drawn < {schema}.sequence_floor() THEN
        PERFORM {schema}.advance_sequences();
        drawn := nextval('{schema}.stamps');
    END IF;
    IF NEW.due_at IS NULL THEN
        INSERT INTO {schema}.pending (stamp, event_id, size, topic) VALUES (drawn, NEW.event_id, NEW.size, NEW.topic);
    ELSE
        INSERT INTO {schema}.scheduled (stamp, event_id, size, topic, due_at)
        VALUES (drawn, NEW.event_id, NEW.size, NEW.topic, greatest(NEW.due_at, clock_timestamp()));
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
