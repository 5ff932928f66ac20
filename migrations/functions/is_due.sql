-- Whether a parked event may run once it is the first of its lane.
-- A SET clause would keep the planner from inlining it.
CREATE OR REPLACE FUNCTION {schema}.is_due(state text, next_attempt_at timestamptz, deadline timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT state <> 'dead' AND (next_attempt_at > now() OR deadline <= now()) IS NOT TRUE
$$;
