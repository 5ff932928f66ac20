-- Everything about an event but its content, or null if there is no such event. An event moves from table to table, so
-- the function is STABLE, which makes it read them all from one snapshot.
CREATE OR REPLACE FUNCTION {schema}.status(wanted uuid) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'id', e.id, 'topic', e.topic, 'key', encode(e.key, 'hex'), 'type', e.type,
        'recorded_at', e.recorded_at, 'due_at', e.due_at, 'deadline', e.deadline,
        'held_at', held.held_at, 'error', held.error, 'erased_at', request.erased_at,
        'cancel_requested_at', nullif(request.requested_at, request.erased_at),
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
