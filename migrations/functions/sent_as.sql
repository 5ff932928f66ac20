-- The rows of the `sent` view for one event. No index covers the ids inside a batch, so this finds the batches whose
-- range of ids includes it. The ORDER BY names the columns of sent_by_id, or PostgreSQL 18 may skip-scan the primary
-- key.
CREATE OR REPLACE FUNCTION {schema}.sent_as(wanted uuid) RETURNS SETOF {schema}.sent LANGUAGE sql STABLE AS $$
    SELECT wanted, stamps[n], sent_at, kafka_offsets[n], kafka_partitions[n], overtakings[n], first_id
    FROM {schema}.sent_batches, LATERAL (SELECT array_position(event_ids, wanted) AS n) AS place
    WHERE first_id BETWEEN {schema}.batch_floor(wanted) AND wanted AND last_id >= wanted AND n IS NOT NULL
    ORDER BY first_id, last_id
$$;
