-- Keep each consumer's place in Kafka beside its effects, so that the two go back together in a restore or a failover.

-- Where a consumer goes on reading a partition. A row is written after the effects that it covers.
CREATE TABLE {schema}.positions (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    next_offset bigint NOT NULL,  -- every message below it is processed, parked or passed over
    first_offset bigint NOT NULL,  -- where the consumer began. It never goes below this by itself
    reread_until bigint NOT NULL,  -- offsets below this are being read again, after the consumer went back by itself
    group_offset bigint NOT NULL,  -- how far Kafka's offset for the group was, when it was last found ahead of this row
    topic_id text,  -- Kafka's, which changes when the topic is made again
    sample_offsets bigint[] NOT NULL,  -- a few messages that were read, by which to tell that Kafka still has them
    sample_fingerprints bigint[] NOT NULL,
    owner text NOT NULL,  -- the process that may write the row
    began_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, topic, kafka_partition)
) WITH (fillfactor = 50);

-- The events that a consumer has passed over because it has no handler for their type.
CREATE TABLE {schema}.unhandled_types (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    type text COLLATE "C" NOT NULL,
    first_offset bigint NOT NULL,
    last_offset bigint NOT NULL,
    events bigint NOT NULL,
    first_event_at timestamptz NOT NULL,  -- when the first of them was recorded
    last_seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, topic, kafka_partition, type)
);

-- What a consumer could not read, or had to go back for. A row stays until it is repaired or dismissed.
-- outbox/incidents.py describes each kind. The offsets are inclusive.
CREATE TABLE {schema}.incidents (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    kind text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,  -- an event type or a handler's name, for the kinds that have one
    first_offset bigint NOT NULL,
    last_offset bigint NOT NULL,
    events bigint,  -- null if only the offsets are known
    overtaken_keys bigint NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    happened_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, topic, kafka_partition, kind, subject, first_offset)
);

-- Tells this database from others that publish to the same topics. A backup or a replica has the same database_id.
CREATE TABLE {schema}.origin (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    database_id text NOT NULL DEFAULT left(encode(uuid_send(gen_random_uuid()), 'base64'), 7),
    instance text NOT NULL,  -- what instance() said when a service last asked
    instance_since timestamptz NOT NULL DEFAULT now(),
    pruned_up_to timestamptz NOT NULL DEFAULT '-infinity'  -- no event that was recorded after this has been pruned
);

-- A digest of the key and value of a message that has only an `id` header to identify it.
ALTER TABLE {schema}.processed_events ADD digest bigint;
ALTER TABLE {schema}.parked ADD digest bigint;

-- Changes whenever the data may have gone back in time. A restart or a failover changes the server's start time, and a
-- restore into a running server changes the file that holds the positions. It reads no table, and works behind a pooler.
CREATE FUNCTION {schema}.instance() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(
        timestamptz_send(pg_postmaster_start_time()) || textsend(pg_relation_filepath('{schema}.positions'))
    ), 'base64'), 7)
$$;

-- Fails a consumer's transaction if the database is not the one from which the consumer read its positions.
CREATE FUNCTION {schema}.require_instance(expected text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF expected <> {schema}.instance() THEN
        RAISE SQLSTATE 'OB001' USING MESSAGE = 'The database has restarted, failed over or been restored.';
    END IF;
END
$$;

-- The ce_origin header of the events that are published from here now: the database's id, a dot, and its instance.
-- Its 15 characters are all the room that record()'s size limit leaves beside the other headers.
CREATE FUNCTION {schema}.current_origin() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO {schema}.origin AS known (instance) VALUES ({schema}.instance())
    ON CONFLICT (only_row) DO UPDATE SET instance = excluded.instance, instance_since = now()
    WHERE known.instance <> excluded.instance;
    SELECT database_id || '.' || instance FROM {schema}.origin
$$;
REVOKE ALL ON FUNCTION {schema}.current_origin() FROM PUBLIC;

-- Of some events that an earlier instance of this database published, those whose transactions it has lost.
-- Their rows are missing, and they are too new to have been pruned and too old to come from a copy that runs beside it.
CREATE FUNCTION {schema}.lost_events(ids uuid[], recorded timestamptz[]) RETURNS SETOF uuid
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT given.id FROM unnest(ids, recorded) AS given (id, recorded_at), {schema}.origin
    WHERE given.recorded_at > pruned_up_to AND given.recorded_at < instance_since
      AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = given.id)
$$;
REVOKE ALL ON FUNCTION {schema}.lost_events(uuid[], timestamptz[]) FROM PUBLIC;

-- As before, but it also stores each event's digest.
CREATE OR REPLACE FUNCTION {schema}.claim(
    who text, given json, take boolean, timeout_ms integer, oldest timestamptz, any_parked boolean
) RETURNS text[] LANGUAGE plpgsql
SET lock_timeout = '250ms' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    setting text;
    retry record;
    head record;
    lapsed record;
    released bigint[] := '{}';
    pruning bigint := pg_sequence_last_value('{schema}.pruning_up_to');
    doubted bigint[] := '{}';
    verdicts text[];
    this_call bigint := CASE WHEN take THEN nextval('{schema}.call_ids') END;
BEGIN
    -- Assignments, unlike PERFORM, start no executor. Kafka's offset will move on the strength of this commit.
    IF current_setting('synchronous_commit') = 'off' THEN
        setting := set_config('synchronous_commit', 'on', true);
    END IF;
    -- A process that is frozen, or that has cut a handler off, must not keep the claim.
    FOREACH setting IN ARRAY '{statement_timeout,idle_in_transaction_session_timeout}'::text[] LOOP
        IF current_setting(setting)::interval NOT BETWEEN interval '1 ms' AND timeout_ms * interval '1 ms' THEN
            setting := set_config(setting, timeout_ms::text, true);
        END IF;
    END LOOP;
    IF version() LIKE '%linux%' THEN
        setting := set_config('client_connection_check_interval', '500', true);
    END IF;

    IF any_parked THEN
        FOR retry IN
            SELECT * FROM json_to_recordset(given) AS (n bigint, lane bigint, id text, source text, parked boolean)
            WHERE parked
        LOOP
            SELECT ctid, event_id, source, {schema}.is_due(state, next_attempt_at, deadline) AS is_due
            INTO head FROM {schema}.parked WHERE lane = retry.lane AND consumer = who AND holds
            ORDER BY place LIMIT 1 FOR UPDATE;
            IF head.event_id = retry.id AND head.source = retry.source AND head.is_due THEN
                released := released || retry.n;
                DELETE FROM {schema}.parked WHERE take AND ctid = head.ctid;
            END IF;
        END LOOP;
    END IF;

    -- An insert succeeds where a row has just been pruned. So an old event is judged first, on one snapshot: that shows
    -- either its row or the horizon that replaced it. Newer events are spared the read, on which SERIALIZABLE handlers
    -- would conflict.
    IF oldest <= to_timestamp(pruning / 1000.0)
        OR oldest <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = who)
    THEN
        doubted := ARRAY(
            SELECT lane
            FROM json_to_recordset(given) AS e (lane bigint, id text, source text, parked boolean, at timestamptz)
            WHERE NOT parked AND (
                at <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = who)
                OR at <= to_timestamp(pruning / 1000.0) AND EXISTS (
                    SELECT FROM {schema}.processed_events WHERE event_id = e.id AND consumer = who AND source = e.source
                    UNION ALL
                    SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = who AND source = e.source
                    OFFSET 0
                )
            )
        );
    END IF;

    -- OFFSET 0 keeps each EXISTS a look-up. `alias` is a business id, which has a row of its own.
    -- An expired event is claimed for a moment too, so that its key cannot pass a call that began in time elsewhere.
    WITH asked AS MATERIALIZED (
        SELECT n, id, source, at, alias, alias_source, attempts, error, digest, CASE
            WHEN parked AND n <> ALL (released) THEN 'held'
            WHEN NOT parked AND EXISTS (
                SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = who AND source = e.source OFFSET 0
            ) THEN 'parked'
            WHEN NOT parked AND deadline <= statement_timestamp() THEN 'expired'
            WHEN NOT parked AND (lane = ANY (doubted) OR EXISTS (
                SELECT FROM {schema}.parked WHERE lane = e.lane AND consumer = who AND holds OFFSET 0
            )) THEN 'held'
            WHEN NOT take AND EXISTS (
                SELECT FROM (VALUES (e.id, e.source), (e.alias, e.alias_source)) AS name (id, source), LATERAL (
                    SELECT FROM {schema}.processed_events
                    WHERE event_id = name.id AND consumer = who AND source = name.source OFFSET 0
                ) AS found
            ) THEN 'done'
            WHEN EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id OFFSET 0) THEN 'cancelled'
            ELSE 'run'
        END AS verdict
        FROM json_to_recordset(given) AS e (
            n bigint, lane bigint, id text, source text, parked boolean, at timestamptz, deadline timestamptz,
            alias text, alias_source text, attempts integer, error text, digest bigint
        )
    ), claimed AS (
        INSERT INTO {schema}.processed_events
            (event_id, consumer, source, event_time, cancelled, attempts, error, call_id, digest)
        SELECT name.id, who, name.source, name.at, verdict = 'cancelled',
               coalesce(attempts, 0) + (verdict = 'run')::integer, error, CASE WHEN verdict = 'run' THEN this_call END,
               name.digest
        FROM asked, LATERAL (
            VALUES (id, source, at, digest), (CASE WHEN verdict = 'run' THEN alias END, alias_source, NULL, NULL)
        ) AS name (id, source, at, digest)
        WHERE take AND verdict IN ('run', 'cancelled', 'expired') AND name.id IS NOT NULL
        ON CONFLICT DO NOTHING
        RETURNING source || E'\n' || event_id AS name
    )
    SELECT array_agg(CASE
        WHEN NOT take OR verdict NOT IN ('run', 'cancelled', 'expired') THEN verdict
        WHEN source || E'\n' || id NOT IN (SELECT name FROM claimed) THEN 'done'
        WHEN verdict <> 'run' THEN verdict
        WHEN alias IS NOT NULL AND alias_source || E'\n' || alias NOT IN (SELECT name FROM claimed) THEN 'done'
        ELSE 'run'
    END ORDER BY n) INTO verdicts FROM asked;

    IF pruning IS DISTINCT FROM pg_sequence_last_value('{schema}.pruning_up_to')
        AND oldest <= to_timestamp(pg_sequence_last_value('{schema}.pruning_up_to') / 1000.0)
    THEN
        RAISE serialization_failure USING MESSAGE = 'Pruning has reached these events. Ask again.';
    END IF;
    INSERT INTO {schema}.calls (id) SELECT this_call WHERE take AND 'run' = ANY (verdicts);
    IF take AND 'expired' = ANY (verdicts) THEN
        -- Another copy in the batch may have a later deadline, and then keeps the claim.
        FOR lapsed IN
            SELECT id, source FROM json_to_recordset(given) AS (n integer, id text, source text)
            WHERE verdicts[n + 1] IN ('run', 'cancelled', 'expired')
            GROUP BY id, source HAVING every(verdicts[n + 1] = 'expired')
        LOOP
            DELETE FROM {schema}.processed_events
            WHERE event_id = lapsed.id AND consumer = who AND source = lapsed.source;
        END LOOP;
    END IF;
    RETURN verdicts;
END
$$;
