-- Keep each consumer's place in Kafka beside its effects, so that the two go back together in a restore or a failover.
-- Let operators pause, seek, rename and remove consumers, and keep a log of who did.
-- Erase a key's events.
-- Stamp an event after the application's deferred constraints, and keep the sequences rising on a new server.

-- Where a consumer goes on reading a partition. A row is written after the effects that it covers.
CREATE TABLE {schema}.positions (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    next_offset bigint NOT NULL,  -- every message below it is processed, parked or passed over
    first_offset bigint NOT NULL,  -- where the consumer began. It never goes below this by itself
    reread_until bigint NOT NULL,  -- offsets below this are being read again, after the consumer went back by itself
    group_offset bigint NOT NULL,  -- the furthest that the group's offset in Kafka has been found ahead of this row
    revision bigint NOT NULL DEFAULT 0,  -- rises with work that moves no offset, such as a retry of an @external call
    topic_id text,  -- Kafka's, which changes when the topic is made again
    sample_offsets bigint[] NOT NULL,  -- a few messages that were read, by which to tell that Kafka still has them
    sample_fingerprints bigint[] NOT NULL,
    owner text NOT NULL,  -- a token of the assignment that may write the row
    began_at timestamptz NOT NULL DEFAULT now(),
    read_back_offset bigint,  -- while passed-over events are being read back: how far that has come
    -- While the next message must wait, because its key has moved: the partition, end offset and old count that it names.
    awaited bigint[],
    waiting_since timestamptz,
    waiting_seen_at timestamptz,  -- renewed every few seconds, since a process that dies leaves `awaited` behind
    generation bigint NOT NULL DEFAULT 0,  -- rises with each seek. A commit in Kafka with a lower one is stale
    sought_offset bigint,  -- where the last seek went
    sought_at timestamptz,
    stale_offset bigint,  -- the group's offset at the last seek, until the group has a commit of that generation
    skipped int8multirange NOT NULL DEFAULT '{}',  -- the offsets that `start` or a seek has left out on purpose
    -- In the offsets from the first of these up to the second, each event that was processed before again_at runs again.
    again_from bigint,
    again_until bigint,
    again_at timestamptz,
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

-- Where each consumer began on each topic. The row is written once, so a later change of `start` has no effect.
CREATE TABLE {schema}.starts (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    start_at timestamptz,  -- null for the earliest message
    partitions integer,  -- how many `start_at` applies to. Those that were added later are read from their beginning
    PRIMARY KEY (consumer, topic)
);

-- While a row is here, the consumer starts no event of the topic. An empty topic stands for all.
CREATE TABLE {schema}.pauses (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    is_for_seek boolean NOT NULL DEFAULT false,
    ends_at timestamptz,  -- a seek's own pause ends by itself, in case the command is killed
    id uuid NOT NULL DEFAULT gen_random_uuid(),  -- by which heartbeats say that they have stopped for it
    paused_at timestamptz NOT NULL DEFAULT now(),
    who text NOT NULL,
    reason text,
    PRIMARY KEY (consumer, topic, is_for_seek)
);

-- The names that consumers have been given by a rename. The newest of a consumer's is its present one.
CREATE TABLE {schema}.consumer_names (
    name text COLLATE "C" PRIMARY KEY,
    consumer text COLLATE "C" NOT NULL,  -- its first name, which every other table and Kafka go on using
    named_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- A removed consumer refuses to start, under any of its names.
ALTER TABLE {schema}.consumers ADD removed_at timestamptz;

-- Who did what. Rows are never changed or pruned, and hold no payload and no event's key.
CREATE TABLE {schema}.actions (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    done_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    who text NOT NULL,  -- as the caller gave it
    database_role text NOT NULL DEFAULT session_user,
    action text NOT NULL,
    consumer text COLLATE "C",
    topic text COLLATE "C",
    details json NOT NULL,
    continues uuid  -- a replay or a discard commits in steps. Each later step's row has the id of the first's
);
CREATE INDEX actions_in_order ON {schema}.actions (done_at) WHERE continues IS NULL;
CREATE INDEX actions_continued ON {schema}.actions (continues) WHERE continues IS NOT NULL;

-- The payload that a dead letter had before it was first replayed with other data.
CREATE TABLE {schema}.original_payloads (
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,  -- empty, like the source, for a letter of the relay's
    source text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    key bytea,
    payload bytea,
    replaced_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (event_id, consumer, source)
);

-- For each key that has been erased, the time up to which its events are. The key itself is not kept.
CREATE TABLE {schema}.erased_keys (
    lane bigint PRIMARY KEY,  -- as in `parked`: a hash of the topic and the key
    erased_up_to timestamptz NOT NULL
);
CREATE INDEX erased_keys_in_order ON {schema}.erased_keys (erased_up_to);
-- The latest of those times. claim() reads this row anyway, and so need not look in erased_keys for any newer event.
ALTER TABLE {schema}.consumers ADD erased_up_to timestamptz;
-- Marks an event of this database as erased. It is cancelled too, which a running handler and any release can see.
ALTER TABLE {schema}.cancellations ADD erased_at timestamptz;

-- Tells this database from others that publish to the same topics. A backup or a replica has the same database_id.
CREATE TABLE {schema}.origin (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    database_id text NOT NULL DEFAULT left(encode(uuid_send(gen_random_uuid()), 'base64'), 7),
    instance text NOT NULL,  -- what instance() said when a service last asked
    instance_since timestamptz NOT NULL DEFAULT now(),
    earlier_instances text[] NOT NULL DEFAULT '{}',
    has_copy boolean NOT NULL DEFAULT false,  -- another database with this id has been seen publishing
    pruned_up_to timestamptz NOT NULL DEFAULT '-infinity'  -- no event that was recorded after this has been pruned
);

-- Over how many partitions the relay spreads each topic's keys. Adding partitions moves keys, so for each earlier count
-- `old_ends` has a list of the offsets at which those partitions ended when the relay stopped using it.
CREATE TABLE {schema}.partitionings (
    topic text COLLATE "C" PRIMARY KEY,
    topic_id text,  -- Kafka's, which changes when the topic is made again
    partitions integer NOT NULL,
    old_ends jsonb NOT NULL
);

-- These two are sequences because setting or reading one conflicts with no transaction.
-- 1 once a transaction has recorded or cancelled an event with synchronous_commit off. What is visible then need not
-- be on disk.
CREATE SEQUENCE {schema}.has_async_commits AS integer MINVALUE 0;
-- A relay publishes events before its raising of read_up_to is on disk, so a crash can set that back too far. This is
-- an odd hash of that relay's term, or 0 once it has stopped cleanly.
CREATE SEQUENCE {schema}.unflushed_term AS integer MINVALUE -2147483648 START 0;

-- The Kafka transactional ids under which a relay may still write. The next relay fences each, and deletes its row.
CREATE TABLE {schema}.transactional_ids (
    id text COLLATE "C" PRIMARY KEY,
    term uuid NOT NULL  -- the lease's, when the row was written
);

-- A row sets off the deferred trigger that queues an event, or withdraws it. That trigger deletes the row, so no other
-- transaction ever sees one. An unlogged table is in no publication, so its deletes need no primary key.
CREATE UNLOGGED TABLE {schema}.unstamped (
    event_id uuid NOT NULL,
    inserted_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    due_at timestamptz,
    size integer,
    is_withdrawal boolean NOT NULL DEFAULT false,
    topic text COLLATE "C"
) WITH (vacuum_truncate = off, autovacuum_vacuum_threshold = 10000);

-- A digest of the key and value of a message that has only an `id` header to identify it.
ALTER TABLE {schema}.processed_events ADD digest bigint;
ALTER TABLE {schema}.parked ADD digest bigint;

-- A hash of the frames through which the last error was raised. A long traceback is stored with some of them cut out.
ALTER TABLE {schema}.parked ADD frames_hash text;

-- Each attempt that an event has used up, for its timeline. The parked row has only the last.
CREATE TABLE {schema}.failed_attempts (
    failed_at timestamptz NOT NULL DEFAULT now(),
    lane bigint NOT NULL,  -- as in `parked`, by which to find a key's rows once its events are processed
    attempt integer NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    error_class text NOT NULL,
    error text,
    PRIMARY KEY (event_id, consumer, source, failed_at)
);
CREATE INDEX failed_attempts_in_order ON {schema}.failed_attempts (failed_at);

-- New functions are only declared here, so that they can be granted. Their text is in functions/, and replaces this.
CREATE FUNCTION {schema}.instance() RETURNS text
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.require_instance(text) RETURNS void
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.current_origin() RETURNS text
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.lost_events(uuid[], timestamptz[], text[]) RETURNS SETOF uuid
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.unmark_batch(timestamptz, uuid, uuid[]) RETURNS SETOF uuid
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_set_limits(integer) RETURNS void
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_release_parked(text, json, boolean) RETURNS bigint[]
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_doubted_lanes(text, json, timestamptz) RETURNS bigint[]
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_judge(text, json, boolean, bigint[], bigint[]) RETURNS TABLE (
    n bigint, id text, source text, at timestamptz, alias text, alias_source text, attempts integer, error text,
    digest bigint, verdict text
)
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_insert(text, json, bigint[], bigint[]) RETURNS text[]
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.claim_undo_expired(text, json, text[]) RETURNS void
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.queue_event() RETURNS trigger
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.sequence_floor() RETURNS bigint
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.advance_sequences() RETURNS void
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.next_call_id() RETURNS bigint
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.advance_places() RETURNS trigger
LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;  -- running consumers call it before it is replaced
CREATE FUNCTION {schema}.as_uuid(text) RETURNS uuid
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.is_erased(bigint, text, timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$ BEGIN RAISE 'Run `outbox migrate`.'; END $$;
CREATE FUNCTION {schema}.erase_on_parking() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
CREATE FUNCTION {schema}.erase_last_error() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
CREATE FUNCTION {schema}.erase_progress() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
CREATE FUNCTION {schema}.inherit_erasures() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
REVOKE ALL ON FUNCTION {schema}.is_erased(bigint, text, timestamptz) FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.erase_on_parking() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.erase_last_error() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.erase_progress() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.inherit_erasures() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.queue_event() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.advance_sequences() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.advance_places() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.current_origin() FROM PUBLIC;
REVOKE ALL ON FUNCTION {schema}.lost_events(uuid[], timestamptz[], text[]) FROM PUBLIC;

-- It has the name of the trigger on `events` that leads to it, so that SET CONSTRAINTS always applies to both.
CREATE CONSTRAINT TRIGGER stamp_at_commit AFTER INSERT ON {schema}.unstamped
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION {schema}.queue_event();
ALTER TABLE {schema}.unstamped ENABLE ALWAYS TRIGGER stamp_at_commit;

-- Not ALWAYS: on a logical replica, the sequences must not advance until it has taken over.
CREATE TRIGGER advance_places BEFORE INSERT ON {schema}.parked
FOR EACH STATEMENT EXECUTE FUNCTION {schema}.advance_places();

-- These keep an erased event's content from coming back, whichever release a consumer runs.
CREATE TRIGGER erase_on_parking BEFORE INSERT ON {schema}.parked
FOR EACH ROW EXECUTE FUNCTION {schema}.erase_on_parking();
CREATE TRIGGER erase_last_error AFTER DELETE ON {schema}.parked
FOR EACH ROW WHEN (OLD.error_class = 'Erased' AND OLD.message IS NULL) EXECUTE FUNCTION {schema}.erase_last_error();
CREATE TRIGGER erase_progress BEFORE INSERT ON {schema}.progress
FOR EACH ROW WHEN (NEW.message IS NOT NULL) EXECUTE FUNCTION {schema}.erase_progress();
CREATE TRIGGER inherit_erasures BEFORE INSERT ON {schema}.consumers
FOR EACH ROW EXECUTE FUNCTION {schema}.inherit_erasures();

-- Roles that were set up for version 2 must go on working. Each kind of role is known by a privilege that it has on an
-- older table, and whoever has that privilege is given what that kind of role needs now.
DO $$
DECLARE
    needed record;
BEGIN
    FOR needed IN
        SELECT what, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS whom
        FROM (VALUES
            -- Whoever takes the monitoring snapshot
            ('SELECT', 'subscriptions', 'SELECT ON {schema}.positions, {schema}.unhandled_types, {schema}.incidents'),
            ('SELECT', 'subscriptions', 'SELECT ON {schema}.pauses, {schema}.consumer_names, {schema}.starts'),
            -- Whoever forgets a consumer
            ('DELETE', 'subscriptions', 'DELETE ON {schema}.positions, {schema}.unhandled_types, {schema}.incidents'),
            -- Whoever prunes
            ('DELETE', 'processed_events', 'SELECT, DELETE ON {schema}.incidents'),
            ('DELETE', 'processed_events', 'SELECT, DELETE ON {schema}.failed_attempts'),
            ('DELETE', 'events', 'SELECT, UPDATE ON {schema}.origin'),
            ('DELETE', 'events', 'SELECT, DELETE ON {schema}.original_payloads'),
            ('DELETE', 'sent_batches', 'EXECUTE ON FUNCTION {schema}.unmark_batch'),
            -- Whoever queues events: a relay, or an operator who repairs
            ('INSERT', 'pending', 'EXECUTE ON FUNCTION {schema}.advance_sequences'),
            -- An operator
            ('INSERT', 'scheduled', 'EXECUTE ON FUNCTION {schema}.sequence_floor'),
            ('INSERT', 'scheduled', 'SELECT, INSERT ON {schema}.actions, {schema}.original_payloads'),
            ('INSERT', 'scheduled', 'INSERT, DELETE ON {schema}.pauses'),
            ('INSERT', 'scheduled', 'INSERT, UPDATE ON {schema}.consumer_names, {schema}.positions, {schema}.incidents'),
            ('INSERT', 'scheduled', 'UPDATE (key, headers, payload) ON {schema}.events'),
            ('INSERT', 'scheduled', 'SELECT, INSERT, UPDATE ON {schema}.erased_keys'),
            ('INSERT', 'scheduled', 'INSERT ON {schema}.held, {schema}.cancellations'),
            ('INSERT', 'scheduled', 'DELETE ON {schema}.pending, {schema}.scheduled'),
            ('INSERT', 'scheduled', 'UPDATE (term) ON {schema}.lease'),
            ('INSERT', 'scheduled', 'UPDATE (error, source) ON {schema}.processed_events'),
            ('INSERT', 'scheduled', 'UPDATE (message) ON {schema}.progress'),
            ('INSERT', 'scheduled', 'EXECUTE ON FUNCTION {schema}.is_erased, {schema}.as_uuid'),
            -- A relay
            ('INSERT', 'lease', 'EXECUTE ON FUNCTION {schema}.instance, {schema}.current_origin'),
            ('INSERT', 'lease',
             'SELECT, INSERT, UPDATE, DELETE ON {schema}.partitionings, {schema}.transactional_ids'),
            ('INSERT', 'lease', 'SELECT ON SEQUENCE {schema}.has_async_commits'),
            ('INSERT', 'lease', 'SELECT, UPDATE ON SEQUENCE {schema}.unflushed_term'),
            -- The owner of the older tables, as whom cancel() runs
            ('TRUNCATE', 'pending', 'SELECT, UPDATE ON SEQUENCE {schema}.has_async_commits, {schema}.unflushed_term'),
            -- A consumer
            ('INSERT', 'processed_events', 'EXECUTE ON FUNCTION {schema}.is_erased'),
            ('INSERT', 'processed_events', 'SELECT ON {schema}.erased_keys'),
            ('INSERT', 'processed_events', 'INSERT, UPDATE ON {schema}.starts'),
            ('INSERT', 'processed_events', 'INSERT ON {schema}.consumer_names, {schema}.actions'),
            ('INSERT', 'processed_events', 'INSERT ON {schema}.failed_attempts'),
            ('INSERT', 'processed_events',
             'SELECT, INSERT, UPDATE, DELETE ON {schema}.positions, {schema}.unhandled_types, {schema}.incidents'),
            ('INSERT', 'processed_events',
             'EXECUTE ON FUNCTION {schema}.instance, {schema}.require_instance, {schema}.current_origin,
              {schema}.lost_events, {schema}.claim_set_limits, {schema}.claim_release_parked,
              {schema}.claim_doubted_lanes, {schema}.claim_judge, {schema}.claim_insert, {schema}.claim_undo_expired,
              {schema}.next_call_id, {schema}.sequence_floor, {schema}.advance_sequences')
        ) AS rule (privilege, older_table, what)
        JOIN pg_catalog.pg_class ON pg_class.oid = to_regclass('{schema}.' || older_table)
        JOIN aclexplode(coalesce(relacl, acldefault('r', relowner))) ON privilege_type = privilege
        WHERE pg_get_userbyid(grantee) <> current_user
    LOOP
        EXECUTE format('GRANT %s TO %s', needed.what, needed.whom);
    END LOOP;
END
$$;
