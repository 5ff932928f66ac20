-- Whether this transaction may prune the consumer's rows, which one process does at a time.
-- claim() must learn of pruning that its snapshot does not show, so the sequence pruning_up_to is first raised past the
-- events that will go. Each rise makes the claims of old events that are under way start again, so it is raised a tenth
-- of `keep` further than needed, and seldom moves.
CREATE OR REPLACE FUNCTION {schema}.begin_pruning(who text, keep interval) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT last_value FROM {schema}.pruning_up_to) < date_part('epoch', now() - keep) * 1000 THEN
        PERFORM pg_advisory_xact_lock(hashtext('outbox pruning_up_to {schema}'));
        PERFORM setval('{schema}.pruning_up_to', greatest(last_value, ahead::bigint))
        FROM {schema}.pruning_up_to, LATERAL (SELECT date_part('epoch', now() - 0.9 * keep) * 1000 AS ahead) AS target;
    END IF;
    RETURN pg_try_advisory_xact_lock(hashtext('outbox prune {schema} ' || who));
END
$$;
