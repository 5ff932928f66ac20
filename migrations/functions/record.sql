-- record() for psql, triggers and other languages. It keeps the rules of the Python function, and a test compares them.
-- It runs with the caller's rights, so it allows nothing that the caller could not do with an INSERT.
-- `data` is polymorphic because json and jsonb do not convert to each other unasked. A bare literal arrives as text.
-- It works in UTC, where a day of an interval is always 24 hours, as a day of Python's timedelta is.
CREATE OR REPLACE FUNCTION {schema}.record(
    topic text,
    data anycompatible,
    key text DEFAULT NULL,
    type text DEFAULT NULL,
    headers jsonb DEFAULT NULL,
    delay interval DEFAULT NULL,
    at timestamptz DEFAULT NULL,
    deadline interval DEFAULT NULL,
    deadline_at timestamptz DEFAULT NULL,
    dedup_key text DEFAULT NULL,
    keyless boolean DEFAULT false,
    source text DEFAULT 'outbox',
    max_event_bytes integer DEFAULT 1048588
) RETURNS uuid LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' AS $$
DECLARE
    framing CONSTANT integer := 410;
    framing_per_header CONSTANT integer := 8;
    calendar CONSTANT tstzrange := '[0001-01-01 00:00Z, 10000-01-01 00:00Z)';
    clock CONSTANT timestamptz := clock_timestamp();
    micros CONSTANT bigint := extract(epoch FROM clock) * 1000000;
    due CONSTANT timestamptz := coalesce(at, clock + delay);
    expiry CONSTANT timestamptz := coalesce(deadline_at, coalesce(due, clock) + deadline);
    kind CONSTANT text := coalesce(type, topic);
    key_bytes CONSTANT bytea := convert_to(key, 'UTF8');
    problem text;
    body bytea;
    body_type text;
    size bigint;
    new_id uuid;
    first_id uuid;
BEGIN
    problem := CASE
        WHEN topic IS NULL OR topic !~ '^[A-Za-z0-9._-]{1,249}$' OR topic IN ('.', '..') THEN format(
            '%L is not a legal topic. A topic name is 1 to 249 ASCII letters, digits, ''.'', ''_'' or ''-'', '
            'other than ''.'' and ''..''.', left(topic, 80))
        WHEN kind = '' THEN 'The type must not be empty.'
        WHEN key IS NULL AND keyless IS NOT TRUE THEN
            'A null key would lose the event''s order. Give a key, or keyless => true for an event that needs no order.'
        WHEN key IS NOT NULL AND keyless THEN 'Both key and keyless are given. Give one of them.'
        WHEN delay IS NOT NULL AND at IS NOT NULL THEN 'Both delay and at are given. Give one of them.'
        WHEN deadline IS NOT NULL AND deadline_at IS NOT NULL THEN
            'Both deadline and deadline_at are given. Give one of them.'
        WHEN NOT (calendar @> due AND calendar @> expiry) THEN
            'The due time or the deadline is outside the years 1 to 9999.'
        WHEN dedup_key = '' THEN 'dedup_key is empty. Give each submission its own, or NULL for no guard.'
        WHEN source IS NULL OR source !~ '^(?!#)[!-~]{1,200}$' THEN
            'source must be a URI reference of at most 200 characters, such as /shop.'
        WHEN max_event_bytes IS NULL OR max_event_bytes NOT BETWEEN 1 AND 90000000 THEN
            'max_event_bytes must be from 1 to 90000000.'
        WHEN pg_typeof(data) <> ALL ('{json,jsonb,text,varchar,bytea}'::regtype[]) THEN
            format('The data must be JSON or bytea, not %s. Convert it with to_json().', pg_typeof(data))
        WHEN jsonb_typeof(headers) <> 'object' THEN 'headers must be a JSON object of names and text.'
    END;
    size := framing + length(source) + octet_length(convert_to(kind, 'UTF8')) + coalesce(octet_length(key_bytes), 0);
    IF problem IS NULL AND headers <> '{}' THEN
        SELECT size + sum(framing_per_header + octet_length(convert_to(name || (value #>> '{}'), 'UTF8'))), min(CASE
            WHEN name = '' THEN 'A header''s name must not be empty.'
            WHEN lower(name COLLATE "C") ~ '^(ce_|content-type$)' THEN format(
                'The header %L is reserved: content-type and ce_* carry the event itself. Rename it.', left(name, 80))
            WHEN jsonb_typeof(value) <> 'string' THEN format(
                'The header %L must be text, not %s. Convert it with ::text.', left(name, 80), jsonb_typeof(value))
        END) INTO size, problem FROM jsonb_each(headers) AS header (name, value);
    END IF;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;

    IF data IS NULL THEN
        NULL;  -- a tombstone
    ELSIF pg_typeof(data) = 'bytea'::regtype THEN
        body := data;
        body_type := 'application/octet-stream';
    ELSE
        body := convert_to(data::json::text, 'UTF8');
        body_type := 'application/json';
    END IF;
    size := size + coalesce(octet_length(body), 0);
    IF size > max_event_bytes THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'The event is %s bytes with its key and headers, over the size limit of %s. Store the content elsewhere '
            'and send a reference, or raise max_event_bytes together with the topic''s max.message.bytes.',
            size, max_event_bytes);
    END IF;

    -- A UUIDv7: 48 bits of milliseconds, the version, 12 bits of their fraction, and the last half of a random UUID.
    new_id := encode(
        int8send(((micros / 1000) << 16) | (7 << 12) | (micros % 1000 * 4096 / 1000))
        || substr(uuid_send(gen_random_uuid()), 9), 'hex');

    IF dedup_key IS NOT NULL THEN
        -- DO UPDATE, because DO NOTHING would not return a row that committed while we waited for it.
        INSERT INTO {schema}.dedup_keys AS known (digest, event_id, expires_at)
        VALUES (
            sha256(convert_to(topic, 'UTF8') || decode('00', 'hex') || convert_to(dedup_key, 'UTF8')),
            new_id, greatest(now(), due) + interval '168 hours'
        )
        ON CONFLICT (digest) DO UPDATE
        SET event_id = CASE WHEN known.expires_at > now() THEN known.event_id ELSE excluded.event_id END,
            expires_at = CASE WHEN known.expires_at > now() THEN known.expires_at ELSE excluded.expires_at END
        RETURNING event_id INTO first_id;
        IF first_id <> new_id THEN
            RETURN first_id;
        END IF;
    END IF;

    INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, due_at, deadline)
    VALUES (new_id, topic, key_bytes, kind, source, body_type, nullif(headers, '{}')::json, body, due, expiry);
    RETURN new_id;
END
$$;
