-- Moves the sequences that number our rows past every number that an earlier server can have drawn from them.
-- Logical replication copies rows but not sequences, which start again at 1, and a restore or a failover can set them
-- back. So a sequence that is below sequence_floor() jumps to the time in microseconds: once after each start of a
-- server. It counts up by one from there, far more slowly than the clock, so the next jump is to a higher number.
-- The numbers stay below 2^53, where JSON readers begin to round, until the year 2255.
CREATE OR REPLACE FUNCTION {schema}.advance_sequences() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    counter regclass;
    target bigint;
BEGIN
    FOREACH counter IN ARRAY ARRAY['{schema}.stamps', '{schema}.call_ids', '{schema}.parked_place_seq'] LOOP
        CONTINUE WHEN pg_sequence_last_value(counter) >= {schema}.sequence_floor();
        BEGIN
            -- Without the lock, the slower of two callers could set back a sequence that is in use again.
            PERFORM pg_advisory_xact_lock(hashtext('outbox advance_sequences {schema}'));
            IF coalesce(pg_sequence_last_value(counter), 0) < {schema}.sequence_floor() THEN
                target := greatest(date_part('epoch', clock_timestamp()) * 1000000, {schema}.sequence_floor());
                -- If read_up_to has started again too, a relay of the earlier server may have read any stored event.
                IF counter = '{schema}.stamps'::regclass AND pg_sequence_last_value('{schema}.read_up_to') IS NULL THEN
                    PERFORM setval('{schema}.read_up_to', target);
                END IF;
                PERFORM setval(counter, target);
            END IF;
            -- Rolling this block back frees the lock, so nobody waits for our transaction. It does not undo setval.
            RAISE SQLSTATE 'OB002';
        EXCEPTION WHEN SQLSTATE 'OB002' THEN
            NULL;
        END;
    END LOOP;
END
$$;
