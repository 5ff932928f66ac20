-- An event's id as the events table would have it, or null. Another producer's id can be any text, which a cast refuses.
CREATE OR REPLACE FUNCTION {schema}.as_uuid(id text) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN id ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN id::uuid END
$$;
