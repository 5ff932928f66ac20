-- When this server started or, if it was a standby, replayed its last commit, in microseconds since 1970. In the
-- sequences that advance_sequences() looks after, a number below this may have been used already, on another server.
-- It has no SET clause, so that the planner can inline it.
CREATE OR REPLACE FUNCTION {schema}.sequence_floor() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', greatest(pg_postmaster_start_time(), pg_last_xact_replay_timestamp())) * 1000000)::bigint
$$;
