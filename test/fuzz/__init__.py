"""A query fuzzer: random schemas, queries and writes, checked against PostgreSQL's own answers."""
