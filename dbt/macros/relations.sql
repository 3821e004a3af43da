{# dbt rebuilds a model by swapping names, and drops the old relation with CASCADE. These replace its own macros, so
   that no stream table goes with that. #}

{% macro rename_relation(from_relation, to_relation) -%}
    {% do dbt.rename_relation(from_relation, to_relation) %}
    {% set backup = make_backup_relation(to_relation, "table") %}
    {% call statement("move_views") -%}
        {{ trickle.trickle_move_views_sql(backup.include(database=false) | string, to_relation.identifier) }}
    {%- endcall %}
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
