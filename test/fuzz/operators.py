"""Operators and functions, as a template and the types of its arguments. Each always gives the same text."""

from .datatypes import ARRAY, BOOL, CASELESS, DATE, FLOAT, ICU, INT, INTERVAL, JSONB, NUMERIC, TEXT, TIMESTAMP, Type

Signature = tuple[str, tuple[Type, ...]]

# The first for each type makes it from an integer, which nearly every scope has.
OPERATORS: dict[Type, list[Signature]] = {
    INT: [
        ("(@ % 2)", (INT,)),
        ("(@ + @)", (INT, INT)),
        ("(@ - @)", (INT, INT)),
        ("(@ * @ % 5)", (INT, INT)),
        ("(@ / nullif(@, 0))", (INT, INT)),
        ("abs(@)", (INT,)),
        ("length(@)", (TEXT,)),
        ("(@)::int", (BOOL,)),
        ("scale(@)", (NUMERIC,)),
        ("cardinality(@)", (ARRAY,)),
        ("(@)[1]", (ARRAY,)),
        ("extract(day FROM @)::int", (DATE,)),
        ("extract(hour FROM @)::int", (INTERVAL,)),
        ("ascii(@)", (CASELESS,)),
    ],
    NUMERIC: [
        ("(@ * 0.5)", (INT,)),
        ("(@ + @)", (NUMERIC, NUMERIC)),
        ("(@ * @)", (NUMERIC, INT)),
        ("round(@, 1)", (NUMERIC,)),
    ],
    FLOAT: [("(@ % 8 * 0.5::float8)", (INT,)), ("(@ + @)", (FLOAT, FLOAT)), ("(- @)", (FLOAT,))],
    TEXT: [
        ("chr(97 + (@ % 3)::int)", (INT,)),
        ("(@ || @)", (TEXT, TEXT)),
        ("left(@, 1)", (TEXT,)),
        ('upper(@ COLLATE "C")', (TEXT,)),
        ("(@)::text", (NUMERIC,)),
        ("(@)::text", (INTERVAL,)),
        ("(@)::text", (TIMESTAMP,)),
        ('(@ COLLATE "C")', (CASELESS,)),
        ("(@ ->> 'k')", (JSONB,)),
    ],
    ICU: [('(chr(65 + (@ % 3)::int) COLLATE "und-x-icu")', (INT,)), ("upper(@)", (ICU,)), ("(@ || @)", (ICU, ICU))],
    CASELESS: [("(chr(65 + (@ % 3)::int) COLLATE caseless)", (INT,)), ("(@ || @)", (CASELESS, CASELESS))],
    BOOL: [
        ("(@ > 1)", (INT,)),
        ("(@ BETWEEN @ AND 3)", (INT, INT)),
        ("(@ IN (@, 2))", (INT, INT)),
        ("(@ = ANY ((@)::int[]))", (INT, ARRAY)),
        ("(@ && @)", (ARRAY, ARRAY)),
        ("(@ = @)", (INT, NUMERIC)),
        ("(@ = @)", (FLOAT, INT)),
        ("(@ = @)", (DATE, TIMESTAMP)),
        ("(@ LIKE 'a%')", (TEXT,)),
        ("(@ ? 'k')", (JSONB,)),
    ],
    DATE: [("('2001-01-01'::date + (@ % 3)::int)", (INT,)), ("(@ + 1)", (DATE,)), ("(@)::date", (TIMESTAMP,))],
    TIMESTAMP: [
        ("to_timestamp(978307200 + @ % 3 * 86400)", (INT,)),
        ("date_trunc('day', @)", (TIMESTAMP,)),
        ("(@ + interval '1 day')", (TIMESTAMP,)),
    ],
    INTERVAL: [
        ("(@ % 3 * interval '12 hours')", (INT,)),
        ("(@ + @)", (INTERVAL, INTERVAL)),
        ("(@ - @)", (TIMESTAMP, TIMESTAMP)),
    ],
    ARRAY: [("ARRAY[@]::int[]", (INT,)), ("(@ || @)", (ARRAY, ARRAY)), ("(@)[1:1]", (ARRAY,))],
    JSONB: [("jsonb_build_object('k', @)", (INT,)), ("(@ -> 'k')", (JSONB,)), ("to_jsonb(@)", (ARRAY,))],
}

# The data lies around the year 2001, so no answer depends on when it is asked for.
CLOCK_TESTS: list[Signature] = [
    ("(@ > now() - interval '200 years')", (TIMESTAMP,)),
    ("(@ > now() - interval '1 hour')", (TIMESTAMP,)),
    ("(@ <= now())", (TIMESTAMP,)),
    ("(now() < @ + interval '500 years')", (TIMESTAMP,)),
    ("(now() - @ > interval '10 years' * @)", (TIMESTAMP, INT)),
    ("(extract(year FROM age(@)) >= 2)", (TIMESTAMP,)),
    ("(current_date - (@)::text::date > 2000 * @)", (DATE, INT)),
    ("(@ < current_date)", (DATE,)),
    ("(@ >= current_date - 7)", (DATE,)),
    ("('1900-01-01'::date + (@ % 2)::int * 200000 > current_date)", (INT,)),
]
