-- A value that changes whenever the data may have gone back in time. A restart or a failover changes the server's start
-- time, and a restore into a running server changes the file in which the positions are stored.
-- Recovery from one backend's crash changes neither, and loses nothing of a consumer's, whose commits are synchronous.
-- It reads no table and no session state, so it adds no SERIALIZABLE conflict and works behind a pooler.
CREATE OR REPLACE FUNCTION {schema}.instance() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(
        timestamptz_send(pg_postmaster_start_time()) || textsend(pg_relation_filepath('{schema}.positions'))
    ), 'base64'), 7)
$$;
