-- The lowest first_id that a row of sent_batches can have if it contains this id. All ids in a row share their first
-- ten characters, so that is those characters followed by zeros.
CREATE OR REPLACE FUNCTION {schema}.batch_floor(id uuid) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT (left(id::text, 10) || '000-0000-0000-000000000000')::uuid
$$;
