-- A row commits together with the handler's writes.
CREATE TABLE {schema}.processed_events (
    processed_at timestamptz NOT NULL DEFAULT now(),
    event_id text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    PRIMARY KEY (event_id, consumer, source)
);

-- Messages that a consumer has taken off Kafka and not processed. `lane` is a hash of topic and key.
-- Within a lane, rows that `hold` run in the order of `id`, and keep new messages waiting behind them.
CREATE TABLE {schema}.parked (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer text COLLATE "C" NOT NULL,
    lane bigint NOT NULL,
    source text COLLATE "C" NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    kafka_partition integer NOT NULL,
    kafka_offset bigint NOT NULL,
    key bytea,
    type text NOT NULL,
    message bytea NOT NULL,
    size integer NOT NULL,
    deadline timestamptz,
    state text NOT NULL CHECK (state IN ('waiting', 'retrying', 'dead', 'discarded', 'expired')),
    holds boolean NOT NULL,
    attempts integer NOT NULL,
    next_attempt_at timestamptz,
    error_class text,
    error text,
    traceback text,
    parked_at timestamptz NOT NULL DEFAULT now(),
    changed_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (event_id, consumer, source)
);
CREATE INDEX parked_in_order ON {schema}.parked (consumer, lane, id) WHERE holds;
CREATE INDEX parked_dead ON {schema}.parked (id) WHERE state = 'dead';

-- One row for each lane with parked work: its lock, and when its first event is due (never, for a dead letter).
CREATE TABLE {schema}.parked_keys (
    consumer text COLLATE "C" NOT NULL,
    lane bigint NOT NULL,
    topic text COLLATE "C",
    kafka_partition integer,
    due_at timestamptz,
    PRIMARY KEY (consumer, lane)
);
CREATE INDEX parked_keys_due ON {schema}.parked_keys (consumer, topic, due_at) WHERE due_at IS NOT NULL;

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
