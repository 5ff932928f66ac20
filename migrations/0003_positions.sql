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
    database_id text NOT NULL DEFAULT right(gen_random_uuid()::text, 12),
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
    ), 'hex'), 12)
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
