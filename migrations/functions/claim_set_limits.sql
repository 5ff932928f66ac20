-- Part of claim(): the settings of a handler's transaction, which last until it ends.
CREATE OR REPLACE FUNCTION {schema}.claim_set_limits(timeout_ms integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    setting text;  -- also takes set_config's result: an assignment does not start the executor, which PERFORM would do
BEGIN
    -- The consumer moves past the event once this transaction has committed, so a crash must not undo the commit.
    IF current_setting('synchronous_commit') = 'off' THEN
        setting := set_config('synchronous_commit', 'on', true);
    END IF;
    -- Nobody else can run the event while the claim lasts. So the server ends the transaction of a process that is
    -- frozen, and, where it is able to notice that during a statement, of one that has closed its connection.
    FOREACH setting IN ARRAY '{statement_timeout,idle_in_transaction_session_timeout}'::text[] LOOP
        IF current_setting(setting)::interval NOT BETWEEN interval '1 ms' AND timeout_ms * interval '1 ms' THEN
            setting := set_config(setting, timeout_ms::text, true);
        END IF;
    END LOOP;
    IF version() LIKE '%linux%' THEN
        setting := set_config('client_connection_check_interval', '500', true);
    END IF;
END
$$;
