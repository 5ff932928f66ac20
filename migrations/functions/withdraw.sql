-- Takes a committed event out of whichever queue it is in, if no relay can have sent it. Returns whether it did.
CREATE OR REPLACE FUNCTION {schema}.withdraw(wanted uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unread bigint;
    term_hash bigint := coalesce(pg_sequence_last_value('{schema}.unflushed_term'), 0);
    may_have_crashed boolean;
BEGIN
    -- A crash or a failover empties the lease table. If that happened under a relay, any event that was due may have
    -- been published, whatever the tables and read_up_to now say. The next relay raises read_up_to past them all.
    may_have_crashed := term_hash <> 0 AND NOT EXISTS (
        SELECT FROM {schema}.lease WHERE (hashtext(term::text) | 1) = term_hash
    );
    DELETE FROM {schema}.scheduled WHERE event_id = wanted AND (due_at > clock_timestamp() OR NOT may_have_crashed);
    IF FOUND OR may_have_crashed THEN
        RETURN FOUND;
    END IF;
    -- A held event has been read, so a relay may have published it and been killed before it marked it sent.
    IF EXISTS (SELECT FROM {schema}.sent_as(wanted))
        OR EXISTS (SELECT FROM {schema}.held WHERE event_id = wanted)
    THEN
        RETURN false;
    END IF;

    -- After a move to another server, read_up_to has started again and says nothing of what was read on the old one.
    IF pg_sequence_last_value('{schema}.read_up_to') IS NULL THEN
        PERFORM {schema}.advance_sequences();
    END IF;

    -- A relay that passes this event over must not send its key's next one while a crash could undo our deletion.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM setval('{schema}.has_async_commits', 1);
    END IF;

    -- read_up_to is the watermark above which no relay has read. We delete the row, and then read the watermark. A
    -- relay raises the watermark, and then reads rows, leaving out any that is being deleted. So either we see that it
    -- has risen, and the exception undoes our deletion, or the relay sees our deletion.
    unread := {schema}.pending_stamp(wanted, (SELECT last_value FROM {schema}.read_up_to));
    BEGIN
        DELETE FROM {schema}.pending WHERE stamp = unread AND event_id = wanted;
        IF NOT FOUND OR unread <= (SELECT last_value FROM {schema}.read_up_to) THEN
            RAISE no_data_found;
        END IF;
        RETURN true;
    EXCEPTION WHEN no_data_found THEN
        RETURN false;
    END;
END
$$;
