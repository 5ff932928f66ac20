-- Events, their way to Kafka, and what each consumer has done with them.
-- Every table has a primary key, so a publication FOR ALL TABLES does not make our deletes fail.

-- What was recorded. A row never changes.
CREATE TABLE {schema}.events (
    id uuid PRIMARY KEY,
    recorded_at timestamptz NOT NULL DEFAULT now(),
    deadline timestamptz,
    topic text COLLATE "C" NOT NULL,
    key bytea,
    type text NOT NULL,
    source text NOT NULL,
    content_type text,
    headers json,
    payload bytea
);

-- The default compression is slow enough to show in the time that a large event adds to its transaction.
DO $$
BEGIN
    ALTER TABLE {schema}.events ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END
$$;

-- Commit order. A cache would let one connection hand out numbers below another's.
CREATE SEQUENCE {schema}.stamps AS bigint CACHE 1;

-- Until when the relay sleeps, in milliseconds since 1970. A sequence, because reading one conflicts with nobody.
CREATE SEQUENCE {schema}.asleep_until AS bigint MINVALUE 0;

-- Committed events that Kafka has not confirmed. A foreign key here would fail SERIALIZABLE writers,
-- and a vacuum that truncates would block them.
CREATE TABLE {schema}.pending (
    stamp bigint NOT NULL,
    event_id uuid NOT NULL,
    size integer NOT NULL,
    topic text COLLATE "C" NOT NULL,
    PRIMARY KEY (stamp, event_id)
) WITH (vacuum_truncate = off, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 10000);
CREATE INDEX pending_by_topic ON {schema}.pending (topic, stamp);

CREATE TABLE {schema}.sent (
    event_id uuid NOT NULL,
    stamp bigint NOT NULL,
    sent_at timestamptz NOT NULL DEFAULT now(),
    kafka_offset bigint NOT NULL,
    kafka_partition integer NOT NULL,
    PRIMARY KEY (event_id, stamp)
);

-- Events that the relay has taken out of its scan. While a row `holds`, later events of its key wait here too.
-- An operator sets a dead row to 'replaying' or 'discarded', and the relay then releases the key.
CREATE TABLE {schema}.held (
    event_id uuid PRIMARY KEY,
    stamp bigint NOT NULL,
    held_at timestamptz NOT NULL DEFAULT now(),
    release_at timestamptz,
    size integer NOT NULL,
    topic text COLLATE "C" NOT NULL,
    key_hash bytea,
    state text NOT NULL CHECK (state IN ('waiting', 'dead', 'replaying', 'discarded', 'expired')),
    holds boolean NOT NULL,
    error_class text,
    error text
);
CREATE INDEX held_by_key ON {schema}.held (topic, key_hash) WHERE holds;
CREATE INDEX held_to_release ON {schema}.held (release_at) WHERE release_at IS NOT NULL;

-- Which relay is active. Unlogged, so a crash or failover empties it: that tells the relay, even through a pooler,
-- that what it has read may be gone.
CREATE UNLOGGED TABLE {schema}.lease (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    holder text NOT NULL,
    term uuid NOT NULL,
    expires_at timestamptz NOT NULL,
    stuck jsonb NOT NULL DEFAULT '{}'
);

-- Runs at COMMIT, when the transaction holds all its row locks, so stamps follow commit order.
-- It reads no table: that would make SERIALIZABLE writers conflict.
CREATE FUNCTION {schema}.stamp_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.pending (stamp, event_id, size, topic)
    VALUES (
        nextval('{schema}.stamps'),
        NEW.id,
        coalesce(octet_length(NEW.payload), 0) + coalesce(octet_length(NEW.key), 0)
            + coalesce(octet_length(NEW.headers::text), 0) + octet_length(NEW.type),
        NEW.topic
    );
    -- Notifying commits queue on one server-wide lock, so notify only a sleeping relay. NOTIFY also forbids PREPARE.
    IF pg_sequence_last_value('{schema}.asleep_until') > date_part('epoch', clock_timestamp()) * 1000
        AND current_setting('max_prepared_transactions') = '0'
    THEN
        PERFORM pg_notify(TG_TABLE_SCHEMA, '');
    END IF;
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION {schema}.stamp_event() FROM PUBLIC;

-- WHEN keeps a data-only restore from queueing old events again. ALWAYS covers session_replication_role = replica.
CREATE CONSTRAINT TRIGGER stamp_at_commit AFTER INSERT ON {schema}.events
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.recorded_at = now()) EXECUTE FUNCTION {schema}.stamp_event();
ALTER TABLE {schema}.events ENABLE ALWAYS TRIGGER stamp_at_commit;

-- A row commits together with the handler's writes.
CREATE TABLE {schema}.processed_events (
    processed_at timestamptz NOT NULL DEFAULT now(),
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    PRIMARY KEY (event_id, consumer, source)
);

-- Messages that a consumer has taken off Kafka and not processed. `lane` is a hash of topic and key.
-- Within a lane, rows that `hold` run in the order of `place`, and keep new messages waiting behind them.
-- `place` has no index of its own, which the planner would be tempted to walk to find a lane's head.
CREATE TABLE {schema}.parked (
    place bigint GENERATED ALWAYS AS IDENTITY,
    lane bigint NOT NULL,
    kafka_offset bigint NOT NULL,
    parked_at timestamptz NOT NULL DEFAULT now(),
    changed_at timestamptz NOT NULL DEFAULT now(),
    next_attempt_at timestamptz,
    deadline timestamptz,
    kafka_partition integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    holds boolean NOT NULL DEFAULT true,
    state text NOT NULL DEFAULT 'waiting' CHECK (state IN ('waiting', 'retrying', 'dead', 'discarded', 'expired')),
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    key bytea,
    type text NOT NULL,
    message bytea,  -- MessagePack of [timestamp, headers, value]; null if the event had expired on arrival
    error_class text,
    error text,
    traceback text,
    size integer NOT NULL GENERATED ALWAYS AS (
        200 + coalesce(octet_length(key), 0) + coalesce(octet_length(message), 0)
            + coalesce(octet_length(error), 0) + coalesce(octet_length(traceback), 0)
    ) STORED,
    PRIMARY KEY (event_id, consumer, source)
);
CREATE INDEX parked_in_order ON {schema}.parked (lane, consumer, place) WHERE holds;
CREATE INDEX parked_deadlines ON {schema}.parked (lane, consumer, deadline) WHERE holds AND deadline IS NOT NULL;
CREATE INDEX parked_by_state ON {schema}.parked (state, place) INCLUDE (consumer, size);

-- One row for each lane with parked work: its lock, and when it next needs attention (never, for a dead letter).
CREATE TABLE {schema}.parked_keys (
    lane bigint NOT NULL,
    due_at timestamptz,
    kafka_partition integer,
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C",
    type text COLLATE "C",  -- of its first event
    PRIMARY KEY (lane, consumer)
);
CREATE INDEX parked_keys_due ON {schema}.parked_keys (consumer, topic, type, due_at) WHERE due_at IS NOT NULL;

-- Who has each partition. A row that the next owner finds was left by a process that did not stop cleanly.
CREATE TABLE {schema}.partition_owners (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    owner text NOT NULL,
    PRIMARY KEY (consumer, topic, kafka_partition)
);

-- Calls that began and did not end. Written only after an unclean stop, to find an event that kills its process.
CREATE TABLE {schema}.unfinished_calls (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    kafka_offset bigint NOT NULL,
    times integer NOT NULL,
    PRIMARY KEY (consumer, topic, kafka_partition, kafka_offset)
);

-- Says what a consumer is to do with each of the `given` events, in their order:
--   run      call the handler. With `take`, the event is now claimed, and no longer parked, in this transaction
--   done     it has been processed
--   parked   it is another copy of a parked event
--   held     it must wait for an earlier event of its key, or for its next attempt
--   expired  its deadline has passed
-- It soon gives up on an event that another process has claimed, so that the caller can turn to other keys.
CREATE FUNCTION {schema}.claim(who text, given json, take boolean, timeout_ms integer) RETURNS text[]
LANGUAGE plpgsql
SET lock_timeout = '250ms' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    retry record;
    head record;
    lapsed record;
    released bigint[] := '{}';
    verdicts text[];
BEGIN
    -- Kafka's offset will move on the strength of this commit.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A process that is frozen, or that has cut a handler off, must not keep the claim.
    PERFORM set_config(name, timeout_ms::text, true)
    FROM (VALUES ('statement_timeout'), ('idle_in_transaction_session_timeout')) AS limits (name)
    WHERE current_setting(name)::interval NOT BETWEEN interval '1 ms' AND timeout_ms * interval '1 ms';
    PERFORM set_config('client_connection_check_interval', '500', true) WHERE version() LIKE '%linux%';

    FOR retry IN
        SELECT * FROM json_to_recordset(given) AS (n bigint, lane bigint, id text, source text, parked boolean)
        WHERE parked
    LOOP
        SELECT event_id, source,
               state <> 'dead' AND (next_attempt_at > now() OR deadline <= now()) IS NOT TRUE AS is_due
        INTO head FROM {schema}.parked WHERE lane = retry.lane AND consumer = who AND holds
        ORDER BY place LIMIT 1 FOR UPDATE;
        IF head.event_id = retry.id AND head.source = retry.source AND head.is_due THEN
            released := released || retry.n;
            DELETE FROM {schema}.parked WHERE take AND event_id = retry.id AND consumer = who AND source = retry.source;
        END IF;
    END LOOP;

    -- OFFSET 0 keeps each EXISTS a look-up. `alias` is a business id, which has a row of its own.
    -- An expired event is claimed for a moment too, so that its key cannot pass a call that began in time elsewhere.
    WITH asked AS MATERIALIZED (
        SELECT n, id, source, alias, alias_source, CASE
            WHEN parked AND n <> ALL (released) THEN 'held'
            WHEN NOT parked AND EXISTS (
                SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = who AND source = e.source OFFSET 0
            ) THEN 'parked'
            WHEN NOT parked AND deadline <= statement_timestamp() THEN 'expired'
            WHEN NOT parked AND EXISTS (
                SELECT FROM {schema}.parked WHERE lane = e.lane AND consumer = who AND holds OFFSET 0
            ) THEN 'held'
            WHEN NOT take AND EXISTS (
                SELECT FROM (VALUES (e.id, e.source), (e.alias, e.alias_source)) AS name (id, source), LATERAL (
                    SELECT FROM {schema}.processed_events
                    WHERE event_id = name.id AND consumer = who AND source = name.source OFFSET 0
                ) AS found
            ) THEN 'done'
            ELSE 'run'
        END AS verdict
        FROM json_to_recordset(given) AS e (
            n bigint, lane bigint, id text, source text, parked boolean, deadline timestamptz,
            alias text, alias_source text
        )
    ), claimed AS (
        INSERT INTO {schema}.processed_events (event_id, consumer, source)
        SELECT name.id, who, name.source
        FROM asked, LATERAL (
            VALUES (id, source), (CASE WHEN verdict = 'run' THEN alias END, alias_source)
        ) AS name (id, source)
        WHERE take AND verdict IN ('run', 'expired') AND name.id IS NOT NULL
        ON CONFLICT DO NOTHING
        RETURNING source || E'\n' || event_id AS name
    )
    SELECT array_agg(CASE
        WHEN NOT take OR verdict NOT IN ('run', 'expired') THEN verdict
        WHEN source || E'\n' || id NOT IN (SELECT name FROM claimed) THEN 'done'
        WHEN verdict = 'expired' THEN verdict
        WHEN alias IS NOT NULL AND alias_source || E'\n' || alias NOT IN (SELECT name FROM claimed) THEN 'done'
        ELSE 'run'
    END ORDER BY n) INTO verdicts FROM asked;

    IF take AND 'expired' = ANY (verdicts) THEN
        -- Another copy in the batch may have a later deadline, and then keeps the claim.
        FOR lapsed IN
            SELECT id, source FROM json_to_recordset(given) AS (n integer, id text, source text)
            WHERE verdicts[n + 1] IN ('run', 'expired')
            GROUP BY id, source HAVING every(verdicts[n + 1] = 'expired')
        LOOP
            DELETE FROM {schema}.processed_events
            WHERE event_id = lapsed.id AND consumer = who AND source = lapsed.source;
        END LOOP;
    END IF;
    RETURN verdicts;
END
$$;
