{# The SQL that the materialization sends. These use nothing of dbt's, so that they can be tested without it.
   `name` is qualified and quoted, and `options` has the model's settings. #}

{% macro trickle_literal(value) -%}
    {%- if value is none -%}
        NULL
    {%- else -%}
        E'{{ (value | string).replace("\\", "\\\\").replace("'", "''") }}'
    {%- endif -%}
{%- endmacro %}

{% macro trickle_arguments(name, query, options) -%}
    {%- set key = [options.key] if options.key is string else options.key or [] -%}
    {{ trickle.trickle_literal(name) }}, {{ trickle.trickle_literal(query) }},
    schedule => {{ trickle.trickle_literal(options.schedule or "1s") }},
    refresh_mode => {{ trickle.trickle_literal(options.refresh_mode or "AUTO") }},
    key => ARRAY[{% for column in key %}{{ trickle.trickle_literal(column) }}{{ "" if loop.last else ", " }}{% endfor %}]::text[],
    notify_channel => {{ trickle.trickle_literal(options.notify_channel or none) }},
    reads => {{ trickle.trickle_literal(options.reads or "STORED") }},
    frozen => {{ trickle.trickle_literal(options.frozen or none) }},
    partition_by => {{ trickle.trickle_literal(options.partition_by or none) }}
{%- endmacro %}

{# One row, if the name is taken: "stream table", or dbt's word for the kind of relation. #}
{% macro trickle_kind_sql(name) -%}
    SELECT CASE
        WHEN EXISTS (SELECT FROM trickle.stream_tables WHERE stream_table = c.oid) THEN 'stream table'
        WHEN c.relkind = 'v' THEN 'view'
        WHEN c.relkind = 'm' THEN 'materialized_view'
        ELSE 'table'
    END
    FROM pg_catalog.pg_class AS c WHERE c.oid = to_regclass({{ trickle.trickle_literal(name) }})
{%- endmacro %}

{% macro trickle_differences_sql(name, query, options) -%}
    SELECT unnest(trickle.compare_stream_table({{ trickle.trickle_arguments(name, query, options) }}))
{%- endmacro %}

{% macro trickle_declare_sql(name, query, options) -%}
    SELECT trickle.create_stream_table({{ trickle.trickle_arguments(name, query, options) }}, or_replace => true)
{%- endmacro %}

{% macro trickle_refresh_sql(name) -%}
    SELECT action FROM trickle.refresh_stream_table({{ trickle.trickle_literal(name) }})
{%- endmacro %}

{# The table is dropped only if what is built on it cannot have its new columns, and never if it is a rollup. #}
{% macro trickle_rebuild_sql(name, query, options) -%}
    {%- set arguments = trickle.trickle_arguments(name, query, options) -%}
    {%- set block -%}
        DECLARE
            is_same boolean := 'query' <> ALL (trickle.compare_stream_table({{ arguments }}));
        BEGIN
            PERFORM trickle.create_stream_table({{ arguments }}, or_replace => true);
            IF is_same THEN
                PERFORM trickle.repair_stream_table({{ trickle.trickle_literal(name) }});
            END IF;
        EXCEPTION WHEN dependent_objects_still_exist OR feature_not_supported THEN
            IF EXISTS (SELECT FROM trickle.rollups WHERE stream_table = {{ trickle.trickle_literal(name) }}::regclass) THEN
                RAISE;
            END IF;
            DROP TABLE {{ name }} CASCADE;
            PERFORM trickle.create_stream_table({{ arguments }});
        END
    {%- endset -%}
    DO {{ trickle.trickle_literal(block) }}
{%- endmacro %}

{# Each index that a model has asked for has its definition in its comment. #}
{% macro trickle_index_definition(index) -%}
    {{ "UNIQUE " if index.unique else "" }}USING {{ index.type or "btree" }} ({{ index.columns | join(", ") }})
{%- endmacro %}

{# Their names and definitions. #}
{% macro trickle_indexes_sql(name) -%}
    SELECT i.indexrelid::regclass::text, substr(d.description, length('dbt: ') + 1)
    FROM pg_catalog.pg_index AS i
    INNER JOIN pg_catalog.pg_description AS d ON d.objoid = i.indexrelid AND d.classoid = 'pg_class'::regclass
    WHERE i.indrelid = to_regclass({{ trickle.trickle_literal(name) }}) AND starts_with(d.description, 'dbt: ')
{%- endmacro %}

{# The server chooses its name. #}
{% macro trickle_create_index_sql(name, definition) -%}
    {%- set indexes -%}
        SELECT indexrelid FROM pg_catalog.pg_index WHERE indrelid = {{ trickle.trickle_literal(name) }}::regclass
    {%- endset -%}
    {%- set is_unique = definition.startswith("UNIQUE ") -%}
    {%- set block -%}
        DECLARE
            others oid[] := ARRAY({{ indexes }});
        BEGIN
            CREATE {{ "UNIQUE " if is_unique else "" }}INDEX ON {{ name }} {{ definition[7:] if is_unique else definition }};
            EXECUTE format('COMMENT ON INDEX %s IS %L', ({{ indexes }} AND indexrelid <> ALL (others))::regclass,
                           {{ trickle.trickle_literal("dbt: " ~ definition) }});
        END
    {%- endset -%}
    DO {{ trickle.trickle_literal(block) }}
{%- endmacro %}

{# Starts a query with "above": all that is built on the relation, each with the one that reads it directly. #}
{% macro trickle_with_above(name) -%}
    WITH RECURSIVE above (relation, reader) AS (
        SELECT to_regclass({{ trickle.trickle_literal(name) }})::oid, NULL::oid
        UNION
        SELECT rule.ev_class, coalesce(above.reader, rule.ev_class)
        FROM above
        INNER JOIN pg_catalog.pg_depend AS d
            ON (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, above.relation, 'pg_rewrite'::regclass)
        INNER JOIN pg_catalog.pg_rewrite AS rule ON rule.oid = d.objid AND rule.ev_class <> above.relation
        WHERE rule.rulename IN ('_RETURN', 'trickle_query')
    )
{%- endmacro %}

{# The schemas and names of what a cascade would drop with the relation. #}
{% macro trickle_dependants_sql(name) -%}
    {{ trickle.trickle_with_above(name) }}
    SELECT n.nspname, c.relname
    FROM pg_catalog.pg_class AS c INNER JOIN pg_catalog.pg_namespace AS n ON n.oid = c.relnamespace
    WHERE c.oid IN (SELECT relation FROM above WHERE reader IS NOT NULL)
{%- endmacro %}

{# Those of the stream tables that name it in their own query. #}
{% macro trickle_readers_sql(name) -%}
    {{ trickle.trickle_with_above(name) }}
    SELECT n.nspname, c.relname
    FROM pg_catalog.pg_class AS c INNER JOIN pg_catalog.pg_namespace AS n ON n.oid = c.relnamespace
    WHERE c.oid IN (SELECT reader FROM above) AND c.relkind IN ('r', 'p')
{%- endmacro %}

{# Threads that each swap a relation under one stream table would wait for each other's. So they take turns. #}
{% macro trickle_take_turn_sql(name) -%}
    {{ trickle.trickle_with_above(name) }}
    SELECT pg_advisory_xact_lock(hashtext('trickle'), hashtext('dbt'))
    WHERE EXISTS (SELECT FROM above INNER JOIN pg_catalog.pg_class AS c ON c.oid = relation
                  WHERE reader IS NOT NULL AND c.relkind IN ('r', 'p'))
{%- endmacro %}

{# Points the views between an old relation and a stream table at its successor, which is in the same schema. One that
   does not suit that stays, for the cascade to drop and the run to build again. #}
{% macro trickle_move_views_sql(old, successor) -%}
    {%- set block -%}
        DECLARE
            old_name text := (SELECT quote_ident(relname) FROM pg_catalog.pg_class
                              WHERE oid = to_regclass({{ trickle.trickle_literal(old) }}));
            view record;
        BEGIN
            FOR view IN {{ trickle.trickle_with_above(old) }}
                SELECT DISTINCT c.oid::regclass, c.reloptions
                FROM above
                INNER JOIN pg_catalog.pg_class AS c ON c.oid = above.reader AND c.relkind = 'v'
                INNER JOIN pg_catalog.pg_rewrite AS rule ON (rule.ev_class, rule.rulename) = (above.relation, 'trickle_query')
            LOOP
                BEGIN
                    EXECUTE format('CREATE OR REPLACE VIEW %s %s AS %s', view.oid,
                        'WITH (' || array_to_string(view.reloptions, ', ') || ')',
                        replace(pg_get_viewdef(view.oid), old_name, quote_ident({{ trickle.trickle_literal(successor) }})));
                EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
                    NULL;
                END;
            END LOOP;
        END
    {%- endset -%}
    DO {{ trickle.trickle_literal(block) }}
{%- endmacro %}
