
CREATE FUNCTION trickle.check_codec(library text) RETURNS TABLE (test text, passed boolean, detail text)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_check_codec';
COMMENT ON FUNCTION trickle.check_codec IS 'run the conformance kit against a codec for batches';
