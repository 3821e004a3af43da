{# dbt rebuilds a model by swapping names, and drops the old relation with CASCADE. These replace its own macros, so
   that no stream table goes with that. #}

{% macro rename_relation(from_relation, to_relation) -%}
    {% call statement("take_turn") -%}
        {{ trickle.trickle_take_turn_sql(from_relation.include(database=false) | string) }}
    {%- endcall %}
    {% do dbt.rename_relation(from_relation, to_relation) %}
    {% set backup = make_backup_relation(to_relation, "table").include(database=false) | string %}
    {% call statement("move_views") -%}
        {{ trickle.trickle_move_views_sql(backup, to_relation.identifier) }}
    {%- endcall %}
    {# A stream table that does not suit the new relation would have the swap refused. #}
    {% for schema, name in run_query(trickle.trickle_readers_sql(backup)) if flags.FULL_REFRESH %}
        {% for node in graph.nodes.values() if node.unique_id in selected_resources
            and node.config.materialized == "stream_table" and (node.schema, node.alias) == (schema, name) %}
            {% do adapter.drop_relation(
                api.Relation.create(database=target.database, schema=schema, identifier=name, type="table")) %}
        {% endfor %}
    {% endfor %}
{%- endmacro %}

{# What a cascade takes is no longer what depended on the relation when the run began. So dbt's cache is told at each
   drop, and not beforehand. #}
{% macro postgres__get_relations() -%}
    {{ return([]) }}
{%- endmacro %}

{% macro drop_relation(relation) -%}
    {% set name = relation.include(database=false) | string %}
    {% do trickle.trickle_note_dropped(run_query(trickle.trickle_dependants_sql(name))) %}
    {% do dbt.drop_relation(relation) %}
{%- endmacro %}

{% macro trickle_note_dropped(relations) -%}
    {% for schema, name in relations %}
        {% do adapter.cache_dropped(api.Relation.create(database=target.database, schema=schema, identifier=name)) %}
    {% endfor %}
{%- endmacro %}
