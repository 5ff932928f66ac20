-- Parks an erased event without its content, and as one that will never run. Every such event that a consumer of any
-- release still comes upon ends here: claim() holds it, or its call began before the erasure and has failed.
CREATE OR REPLACE FUNCTION {schema}.erase_on_parking() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Few lanes are erased, and this look-up costs less than the call that makes it again.
    IF EXISTS (SELECT FROM {schema}.erased_keys WHERE lane = NEW.lane) THEN
        IF {schema}.is_erased(NEW.lane, NEW.event_id, NEW.event_time) THEN
            NEW.state := 'discarded';
            NEW.holds := false;
            NEW.error_class := 'Erased';
            NEW.error := '';
            NEW.key := NULL;
            NEW.message := NULL;
        END IF;
    END IF;
    RETURN NEW;
END
$$;
