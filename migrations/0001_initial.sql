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
