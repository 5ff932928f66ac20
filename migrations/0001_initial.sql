-- Events, their way to Kafka, and what each consumer has done with them.
-- Every table has a primary key, so a publication FOR ALL TABLES does not make our deletes fail.

-- What was recorded. A row never changes.
CREATE TABLE {schema}.events (
    id uuid PRIMARY KEY,
    recorded_at timestamptz NOT NULL DEFAULT now(),
    due_at timestamptz,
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

-- No relay has read a pending row above this stamp, so such a row can still be cancelled.
CREATE SEQUENCE {schema}.read_up_to AS bigint MINVALUE 0;

-- Delayed events, until the relay moves them to pending under a new stamp. The old one orders those due at one instant.
-- None is due before its commit began, so the relay need not look far into the past.
CREATE TABLE {schema}.scheduled (
    event_id uuid PRIMARY KEY,
    due_at timestamptz NOT NULL,
    stamp bigint NOT NULL,
    size integer NOT NULL,
    topic text COLLATE "C" NOT NULL
) WITH (vacuum_truncate = off);
CREATE INDEX scheduled_in_order ON {schema}.scheduled (due_at, stamp);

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

-- Each topic's first stamp. It takes one step through the index for each, however long the backlog.
CREATE VIEW {schema}.pending_topics AS
WITH RECURSIVE found AS (
    (SELECT topic, stamp FROM {schema}.pending ORDER BY topic, stamp LIMIT 1)
    UNION ALL
    SELECT following.* FROM found, LATERAL (
        SELECT topic, stamp FROM {schema}.pending WHERE topic > found.topic ORDER BY topic, stamp LIMIT 1
    ) AS following
)
SELECT * FROM found;

-- Since when the event at the head of the pending table has waited.
CREATE VIEW {schema}.oldest_unsent AS
SELECT greatest(recorded_at, due_at) AS since FROM {schema}.events
WHERE id = (SELECT event_id FROM {schema}.pending ORDER BY stamp LIMIT 1);

-- What Kafka has confirmed. A row for each event would cost more than reading and publishing it, so one row holds up to
-- a hundred that were marked together and whose ids begin alike, as UUIDv7s of the same four seconds do.
-- The arrays run in step, and a null id is a gap. The row stays whole and uncompressed on its page.
CREATE TABLE {schema}.sent_batches (
    sent_at timestamptz NOT NULL DEFAULT now(),
    first_id uuid NOT NULL,
    last_id uuid NOT NULL CHECK (left(last_id::text, 10) = left(first_id::text, 10)),
    event_ids uuid[] NOT NULL,
    stamps bigint[] NOT NULL,
    kafka_partitions integer[] NOT NULL,
    kafka_offsets bigint[] NOT NULL,
    overtakings boolean[] NOT NULL,
    PRIMARY KEY (sent_at, first_id)
) WITH (toast_tuple_target = 8160);
CREATE INDEX sent_by_id ON {schema}.sent_batches (first_id, last_id);

-- The same by event, to be read by time. Use sent_as() to find an id.
-- Of two commits that overlap, the higher stamp can rightly go first. Unless a row is `overtaken`, none did.
CREATE VIEW {schema}.sent AS
SELECT event_id, stamp, sent_at, kafka_offset, kafka_partition, overtaken, first_id
FROM {schema}.sent_batches, unnest(event_ids, stamps, kafka_offsets, kafka_partitions, overtakings)
    AS entry (event_id, stamp, kafka_offset, kafka_partition, overtaken)
WHERE event_id IS NOT NULL;

-- No batch that holds this id or a higher one has a lower first_id.
CREATE FUNCTION {schema}.batch_floor(id uuid) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT (left(id::text, 10) || '000-0000-0000-000000000000')::uuid
$$;

-- The order keeps the planner from a skip scan of the primary key.
CREATE FUNCTION {schema}.sent_as(wanted uuid) RETURNS SETOF {schema}.sent LANGUAGE sql STABLE AS $$
    SELECT wanted, stamps[n], sent_at, kafka_offsets[n], kafka_partitions[n], overtakings[n], first_id
    FROM {schema}.sent_batches, LATERAL (SELECT array_position(event_ids, wanted) AS n) AS place
    WHERE first_id BETWEEN {schema}.batch_floor(wanted) AND wanted AND last_id >= wanted AND n IS NOT NULL
    ORDER BY first_id, last_id
$$;

-- Takes these rows out of the sent view, and returns those that nobody else had taken first.
CREATE FUNCTION {schema}.unmark(entries {schema}.sent[]) RETURNS TABLE (event_id uuid, sent_at timestamptz)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    given record;
    place tid;
    had uuid[];
    kept uuid[];
BEGIN
    FOR given IN SELECT sent_at, first_id, array_agg(event_id) AS ids FROM unnest(entries) GROUP BY 1, 2 ORDER BY 1, 2
    LOOP
        SELECT ctid, event_ids INTO place, had FROM {schema}.sent_batches
        WHERE sent_at = given.sent_at AND first_id = given.first_id FOR UPDATE;
        -- Pruning mostly takes a whole batch, in its order. Comparing each id with every other would be most of the work.
        IF had = given.ids THEN
            DELETE FROM {schema}.sent_batches WHERE ctid = place;
            RETURN QUERY SELECT unnest(had), given.sent_at;
            CONTINUE;
        END IF;
        kept := ARRAY(SELECT CASE WHEN id <> ALL (given.ids) THEN id END FROM unnest(had) AS id);
        IF array_remove(kept, NULL) = '{}' THEN
            DELETE FROM {schema}.sent_batches WHERE ctid = place;
        ELSE
            UPDATE {schema}.sent_batches SET event_ids = kept WHERE ctid = place;
        END IF;
        RETURN QUERY SELECT id, given.sent_at FROM unnest(had) AS id WHERE id = ANY (given.ids);
    END LOOP;
END
$$;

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
CREATE INDEX held_dead_runs ON {schema}.held (topic) WHERE NOT holds AND state IN ('dead', 'replaying');
CREATE INDEX held_abandoned ON {schema}.held (held_at) WHERE NOT holds AND state IN ('discarded', 'expired');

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
DECLARE
    bytes integer := coalesce(octet_length(NEW.payload), 0) + coalesce(octet_length(NEW.key), 0)
        + coalesce(octet_length(NEW.headers::text), 0) + octet_length(NEW.type);
BEGIN
    IF NEW.due_at IS NULL THEN
        INSERT INTO {schema}.pending (stamp, event_id, size, topic)
        VALUES (nextval('{schema}.stamps'), NEW.id, bytes, NEW.topic);
    ELSE
        INSERT INTO {schema}.scheduled (stamp, event_id, size, topic, due_at)
        VALUES (nextval('{schema}.stamps'), NEW.id, bytes, NEW.topic, greatest(NEW.due_at, clock_timestamp()));
    END IF;
    -- Notifying commits queue on one server-wide lock, so notify only a sleeping relay. NOTIFY also forbids PREPARE.
    -- Each transaction sets up anew every expression that it reaches, so a relay that is awake costs only the short one.
    IF pg_sequence_last_value('{schema}.asleep_until') > 0 THEN
        IF pg_sequence_last_value('{schema}.asleep_until') > date_part('epoch', clock_timestamp()) * 1000
            AND current_setting('max_prepared_transactions') = '0'
        THEN
            PERFORM pg_notify(TG_TABLE_SCHEMA, '');
        END IF;
    END IF;
    RETURN NEW;  -- ignored, and needs no expression as NULL would
END
$$;
REVOKE ALL ON FUNCTION {schema}.stamp_event() FROM PUBLIC;

-- WHEN keeps a data-only restore from queueing old events again. ALWAYS covers session_replication_role = replica.
CREATE CONSTRAINT TRIGGER stamp_at_commit AFTER INSERT ON {schema}.events
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.recorded_at = now()) EXECUTE FUNCTION {schema}.stamp_event();
ALTER TABLE {schema}.events ENABLE ALWAYS TRIGGER stamp_at_commit;

-- The first event to be recorded under each topic and dedup_key.
CREATE TABLE {schema}.dedup_keys (
    digest bytea PRIMARY KEY,
    event_id uuid NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX dedup_keys_in_order ON {schema}.dedup_keys (expires_at);

-- Requests to cancel. The id is text, as consumers know it. `own` is for an event that the same transaction recorded.
CREATE TABLE {schema}.cancellations (
    event_id text COLLATE "C" PRIMARY KEY,
    requested_at timestamptz NOT NULL DEFAULT now(),
    withdrawn boolean NOT NULL,
    own boolean NOT NULL
);
CREATE INDEX cancellations_in_order ON {schema}.cancellations (withdrawn, requested_at);

-- Pending has no index on the id, which every event would pay for. What is cancelled is usually among the newest.
CREATE FUNCTION {schema}.pending_stamp(wanted uuid, above bigint) RETURNS bigint
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT stamp FROM {schema}.pending WHERE stamp > above AND event_id = wanted ORDER BY stamp DESC LIMIT 1
$$;

-- Runs at COMMIT, after stamp_at_commit has queued the event, and before anybody else can see that.
CREATE FUNCTION {schema}.withdraw_own() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    DELETE FROM {schema}.scheduled WHERE event_id = NEW.event_id::uuid;
    IF NOT FOUND THEN
        DELETE FROM {schema}.pending
        WHERE stamp = (SELECT {schema}.pending_stamp(NEW.event_id::uuid, 0)) AND event_id = NEW.event_id::uuid;
    END IF;
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION {schema}.withdraw_own() FROM PUBLIC;
CREATE CONSTRAINT TRIGGER withdraw_at_commit AFTER INSERT ON {schema}.cancellations
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.own AND NEW.requested_at = now()) EXECUTE FUNCTION {schema}.withdraw_own();
ALTER TABLE {schema}.cancellations ENABLE ALWAYS TRIGGER withdraw_at_commit;

-- Takes a committed event out of whichever queue it is in, if no relay can have sent it.
CREATE FUNCTION {schema}.withdraw(wanted uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unread bigint;
BEGIN
    DELETE FROM {schema}.scheduled WHERE event_id = wanted;
    IF FOUND THEN
        RETURN true;
    END IF;
    -- A held event has been read, so a relay that was killed before it could mark it may have published it.
    IF EXISTS (SELECT FROM {schema}.sent_as(wanted))
        OR EXISTS (SELECT FROM {schema}.held WHERE event_id = wanted)
    THEN
        RETURN false;
    END IF;

    -- We delete and then read the mark. A relay raises the mark, and then reads and leaves out rows being deleted.
    -- So either we see its mark, or it sees our deletion.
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

CREATE FUNCTION {schema}.cancel(wanted uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ours bigint := pg_current_xact_id()::text::bigint;
    is_own boolean;
    is_withdrawn boolean;
BEGIN
    -- A row that we can see and whose writer has not ended is ours. xmin has only the low 32 bits of its writer's id.
    SELECT CASE WHEN recorded_at = now() AND later < 2 ^ 31
        THEN pg_xact_status((ours + later)::text::xid8) = 'in progress' ELSE false END
    INTO is_own FROM {schema}.events, LATERAL (SELECT (xmin::text::bigint - ours) & 4294967295 AS later) AS writer
    WHERE id = wanted;
    is_own := is_own IS TRUE;  -- an event that this snapshot does not show may exist, so the request is left anyway
    INSERT INTO {schema}.cancellations AS earlier (event_id, withdrawn, own) VALUES (wanted::text, is_own, is_own)
    ON CONFLICT (event_id) DO UPDATE SET own = earlier.own
    RETURNING withdrawn INTO is_withdrawn;
    IF NOT is_withdrawn THEN
        is_withdrawn := {schema}.withdraw(wanted);
        UPDATE {schema}.cancellations SET withdrawn = true WHERE is_withdrawn AND event_id = wanted::text;
    END IF;
    RETURN is_withdrawn;
END
$$;
REVOKE ALL ON FUNCTION {schema}.cancel(uuid) FROM PUBLIC;

-- The schedules that a relay has loaded. Every instant up to `reached` has been fired or skipped.
CREATE TABLE {schema}.schedules (
    name text COLLATE "C" PRIMARY KEY,
    reached timestamptz NOT NULL,
    next_run_at timestamptz,
    overdue_at timestamptz,
    skipped bigint NOT NULL DEFAULT 0,
    cron text NOT NULL,
    timezone text NOT NULL,
    success text NOT NULL
);

-- One row for each run, or for each stretch of `skipped` instants from `scheduled_for` on.
CREATE TABLE {schema}.schedule_runs (
    name text COLLATE "C" NOT NULL,
    scheduled_for timestamptz NOT NULL,
    fired_at timestamptz NOT NULL DEFAULT now(),
    overdue_at timestamptz,
    event_id uuid,
    skipped integer NOT NULL,
    PRIMARY KEY (name, scheduled_for)
);
CREATE INDEX schedule_runs_in_order ON {schema}.schedule_runs (fired_at);

-- For each schedule, the runs that tell whether it is overdue: its latest that is past its time, and those after.
CREATE VIEW {schema}.watched_runs AS
SELECT runs.* FROM {schema}.schedules, LATERAL (
    SELECT * FROM {schema}.schedule_runs WHERE name = schedules.name AND scheduled_for >= coalesce((
        SELECT scheduled_for FROM {schema}.schedule_runs WHERE name = schedules.name AND overdue_at < now()
        ORDER BY scheduled_for DESC LIMIT 1
    ), '-infinity')
    ORDER BY scheduled_for LIMIT 100
) AS runs;

-- Every consumer that has run here. It may have forgotten any event whose time is not after `pruned_up_to`.
CREATE TABLE {schema}.consumers (
    name text COLLATE "C" PRIMARY KEY,
    keep_processed interval,  -- null for ever
    pruned_up_to timestamptz NOT NULL DEFAULT '-infinity'
);

-- Raised, in milliseconds since 1970, before any consumer prunes an event of that time. It shows through any snapshot.
CREATE SEQUENCE {schema}.pruning_up_to AS bigint MINVALUE 0;

-- Whether this transaction may prune the consumer's rows. The mark is raised well ahead, so that it seldom moves.
CREATE FUNCTION {schema}.begin_pruning(who text, keep interval) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT last_value FROM {schema}.pruning_up_to) < date_part('epoch', now() - keep) * 1000 THEN
        PERFORM pg_advisory_xact_lock(hashtext('outbox pruning_up_to {schema}'));
        PERFORM setval('{schema}.pruning_up_to', greatest(last_value, ahead::bigint))
        FROM {schema}.pruning_up_to, LATERAL (SELECT date_part('epoch', now() - 0.9 * keep) * 1000 AS ahead) AS mark;
    END IF;
    RETURN pg_try_advisory_xact_lock(hashtext('outbox prune {schema} ' || who));
END
$$;
REVOKE ALL ON FUNCTION {schema}.begin_pruning(text, interval) FROM PUBLIC;

-- The handlers of the process that each consumer started last. An empty type stands for all.
CREATE TABLE {schema}.subscriptions (
    consumer text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, topic, type)
);

-- What each relay and consumer process last said of itself. A relay has no `consumer`.
CREATE TABLE {schema}.processes (
    name text COLLATE "C" PRIMARY KEY,
    consumer text COLLATE "C",
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now(),
    stopped boolean NOT NULL,
    report jsonb NOT NULL
);

-- What each process did in each ten seconds of the last day. No two write the same row, so none can block another.
CREATE TABLE {schema}.activity (
    began_at timestamptz NOT NULL,
    process text COLLATE "C" NOT NULL,
    sent bigint NOT NULL,
    processed bigint NOT NULL,
    failures bigint NOT NULL,
    oldest_unsent_at timestamptz,
    unsent_for interval,
    PRIMARY KEY (began_at, process)
);

-- A row commits together with the handler's writes. `error` is that of the attempt before, if it failed.
-- `event_time` is what any copy of the event says: when it was recorded, or due. A business id has none, and is kept.
CREATE TABLE {schema}.processed_events (
    processed_at timestamptz NOT NULL DEFAULT now(),
    event_time timestamptz,
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    cancelled boolean NOT NULL DEFAULT false,
    attempts integer NOT NULL DEFAULT 1,
    call_id bigint,
    error text,
    PRIMARY KEY (event_id, consumer, source)
);
CREATE INDEX processed_in_order ON {schema}.processed_events (consumer, greatest(processed_at, event_time))
WHERE event_time IS NOT NULL;

-- When each successful call ran. A batch's events share a row.
CREATE SEQUENCE {schema}.call_ids AS bigint CACHE 100;
CREATE TABLE {schema}.calls (
    id bigint PRIMARY KEY,
    started_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz
);

-- Runs at COMMIT, which saves every handler a round trip.
CREATE FUNCTION {schema}.end_call() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- An UPDATE would read the table, and so make SERIALIZABLE handlers conflict.
    INSERT INTO {schema}.calls (id) VALUES (NEW.id) ON CONFLICT (id) DO UPDATE SET ended_at = clock_timestamp();
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION {schema}.end_call() FROM PUBLIC;
CREATE CONSTRAINT TRIGGER end_at_commit AFTER INSERT ON {schema}.calls
DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.ended_at IS NULL AND NEW.started_at = now()) EXECUTE FUNCTION {schema}.end_call();

-- What a handler last reported. It is written outside the handler's transaction.
CREATE TABLE {schema}.progress (
    reported_at timestamptz NOT NULL DEFAULT now(),
    done float8 NOT NULL,
    total float8,
    attempt integer NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    message text,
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
    event_time timestamptz NOT NULL DEFAULT now(),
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
CREATE INDEX parked_abandoned ON {schema}.parked (consumer, greatest(changed_at, event_time))
WHERE state IN ('discarded', 'expired');

-- Whether a parked row may run once it heads its lane. It has no SET clause, so that the planner can inline it.
CREATE FUNCTION {schema}.is_due(state text, next_attempt_at timestamptz, deadline timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT state <> 'dead' AND (next_attempt_at > now() OR deadline <= now()) IS NOT TRUE
$$;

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
--   run        call the handler. With `take`, the event is now claimed, and no longer parked, in this transaction
--   cancelled  the same, but without calling the handler
--   done       it has been processed
--   parked     it is another copy of a parked event
--   held       it must wait for an earlier event of its key or for its next attempt, or its row may have been pruned
--   expired    its deadline has passed
-- It soon gives up on an event that another process has claimed, so that the caller can turn to other keys.
-- `oldest` is the earliest of the events' times, and `any_parked` says whether any of them comes from the parked table.
CREATE FUNCTION {schema}.claim(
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
        SELECT n, id, source, at, alias, alias_source, attempts, error, CASE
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
            alias text, alias_source text, attempts integer, error text
        )
    ), claimed AS (
        INSERT INTO {schema}.processed_events
            (event_id, consumer, source, event_time, cancelled, attempts, error, call_id)
        SELECT name.id, who, name.source, name.at, verdict = 'cancelled',
               coalesce(attempts, 0) + (verdict = 'run')::integer, error, CASE WHEN verdict = 'run' THEN this_call END
        FROM asked, LATERAL (
            VALUES (id, source, at), (CASE WHEN verdict = 'run' THEN alias END, alias_source, NULL)
        ) AS name (id, source, at)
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

-- Everything about an event but its content, or null if there is none. STABLE, so that it is all from one snapshot.
CREATE FUNCTION {schema}.status(wanted uuid) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'id', e.id, 'topic', e.topic, 'key', encode(e.key, 'hex'), 'type', e.type,
        'recorded_at', e.recorded_at, 'due_at', e.due_at, 'deadline', e.deadline,
        'held_at', held.held_at, 'error', held.error, 'cancel_requested_at', request.requested_at,
        'sent_at', sent.sent_at, 'partition', sent.kafka_partition, 'offset', sent.kafka_offset,
        'state', CASE
            WHEN request.withdrawn THEN 'cancelled'
            WHEN sent.sent_at IS NOT NULL THEN 'sent'
            WHEN held.state = 'waiting' THEN 'held'
            WHEN held.state <> 'replaying' THEN held.state
            WHEN e.due_at > clock_timestamp() OR EXISTS (SELECT FROM {schema}.scheduled WHERE event_id = e.id)
                THEN 'scheduled'
            ELSE 'pending'
        END,
        'consumers', (
            SELECT coalesce(json_object_agg(consumer, json_build_object(
                'outcome', CASE
                    WHEN done.cancelled THEN 'cancelled'
                    WHEN NOT done.cancelled THEN 'processed'
                    WHEN parked.state IS NULL THEN 'running'
                    WHEN parked.state IN ('waiting', 'retrying') AND told.reported_at > parked.changed_at
                        AND told.attempt > parked.attempts AND (parked.next_attempt_at > clock_timestamp()) IS NOT TRUE
                        THEN 'running'
                    ELSE parked.state
                END,
                'attempts', coalesce(done.attempts, parked.attempts, 0),
                'last_error', coalesce(done.error, parked.error_class || ': ' || parked.error),
                'next_attempt_at', parked.next_attempt_at,
                'wait', date_part('epoch', calls.started_at - greatest(e.recorded_at, e.due_at)),
                'duration', date_part('epoch', calls.ended_at - calls.started_at),
                'changed_at', coalesce(calls.ended_at, done.processed_at, parked.changed_at, told.reported_at),
                'progress', CASE WHEN told.done IS NOT NULL THEN json_build_object(
                    'done', told.done, 'total', told.total, 'message', told.message, 'reported_at', told.reported_at
                ) END
            ) ORDER BY consumer), '{}')
            FROM (SELECT * FROM {schema}.processed_events WHERE event_id = e.id::text AND source = e.source) AS done
            FULL JOIN (SELECT * FROM {schema}.parked WHERE event_id = e.id::text AND source = e.source) AS parked
                USING (consumer)
            FULL JOIN (SELECT * FROM {schema}.progress WHERE event_id = e.id::text AND source = e.source) AS told
                USING (consumer)
            LEFT JOIN LATERAL (SELECT * FROM {schema}.calls WHERE id = done.call_id OFFSET 0) AS calls ON true
        )
    )
    FROM {schema}.events AS e
    LEFT JOIN {schema}.held ON held.event_id = wanted
    LEFT JOIN {schema}.cancellations AS request ON request.event_id = wanted::text
    LEFT JOIN (SELECT * FROM {schema}.sent_as(wanted) ORDER BY stamp LIMIT 1) AS sent ON true
    WHERE e.id = wanted);
END
$$;
REVOKE ALL ON FUNCTION {schema}.status(uuid) FROM PUBLIC;
