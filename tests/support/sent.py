"""Change the sent view as if it were a table."""


def editing_sent(statements, schema="outbox"):
    """SQL that runs the statements on a table `sent`, and packs what they leave into batches again."""
    return f"""
    LOCK {schema}.sent_batches;
    CREATE TEMP TABLE sent ON COMMIT DROP AS
    SELECT event_id, stamp, sent_at, kafka_offset, kafka_partition, overtaken FROM {schema}.sent;
    ALTER TABLE sent ALTER sent_at SET DEFAULT now(), ALTER overtaken SET DEFAULT false;
    {statements};
    DELETE FROM {schema}.sent_batches;
    INSERT INTO {schema}.sent_batches
    SELECT sent_at, min(event_id::text)::uuid, max(event_id::text)::uuid, array_agg(event_id), array_agg(stamp),
           array_agg(kafka_partition), array_agg(kafka_offset), array_agg(overtaken)
    FROM sent GROUP BY sent_at, {schema}.batch_floor(event_id), (stamp - (SELECT min(stamp) FROM sent)) / 100"""
