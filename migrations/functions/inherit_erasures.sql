-- A new consumer may read from before the erasures that there have been, so its claims must look out for them too.
CREATE OR REPLACE FUNCTION {schema}.inherit_erasures() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NEW.erased_up_to := (SELECT max(erased_up_to) FROM {schema}.erased_keys);
    RETURN NEW;
END
$$;
