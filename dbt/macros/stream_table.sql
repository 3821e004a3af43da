{% materialization stream_table, adapter="postgres" %}
    {% set target = this.incorporate(type="table") %}
    {% set name = target.include(database=false) | string %}
    {% set options = {} %}
    {% for option in ["schedule", "refresh_mode", "key", "notify_channel", "reads", "frozen", "partition_by"] %}
        {% do options.update({option: config.meta_get(option) if config.meta_get and config.meta_get(option) else config.get(option)}) %}
    {% endfor %}
    {% set indexes = [] %}
    {% for index in config.get("indexes") or [] %}
        {% do indexes.append(trickle.trickle_index_definition(adapter.parse_index(index))) %}
    {% endfor %}

    {{ run_hooks(pre_hooks, inside_transaction=false) }}
    {{ run_hooks(pre_hooks, inside_transaction=true) }}
    {% set kind = run_query(trickle.trickle_kind_sql(name)).columns[0].values() | first | default(none) %}
    {% set applies = true %}
    {% if kind is none %}
        {% call statement("main") %}{{ trickle.trickle_declare_sql(name, sql, options) }}{% endcall %}
    {% elif kind == "table" and options.frozen %}
        {% do exceptions.raise_compiler_error(name ~ " is a plain table, and may hold history. Rename it, run the model,"
            ~ " and import its rows with trickle.rewrite_history().") %}
    {% elif kind != "stream table" %}
        {% do trickle.trickle_take_the_place_of(target.incorporate(type=kind), sql, options) %}
    {% else %}
        {% set applies = trickle.trickle_update(name, sql, options, indexes) %}
    {% endif %}
    {# The call may have locked the table against its readers, who are not to wait for an index. #}
    {% do apply_grants(target, config.get("grants"), should_revoke=true) %}
    {% do adapter.commit() %}

    {% set present = run_query(trickle.trickle_indexes_sql(name)).columns[1].values() %}
    {% for definition in indexes | unique if applies and definition not in present %}
        {% call statement("index") %}{{ trickle.trickle_create_index_sql(name, definition) }}{% endcall %}
    {% endfor %}
    {# The models that follow read it as of now. #}
    {% call statement("refresh") %}{{ trickle.trickle_refresh_sql(name) }}{% endcall %}
    {% do adapter.commit() %}

    {% call statement("begin") %}SELECT 1{% endcall %}
    {% do persist_docs(target, model) %}
    {{ run_hooks(post_hooks, inside_transaction=true) }}
    {% do adapter.commit() %}
    {{ run_hooks(post_hooks, inside_transaction=false) }}
    {{ return({"relations": [target]}) }}
{% endmaterialization %}


{# For a model that was materialized otherwise. Stream tables that read it follow its name. #}
{% macro trickle_take_the_place_of(old, query, options) %}
    {% set built = make_intermediate_relation(old.incorporate(type="table")) %}
    {% set backup = make_backup_relation(old, old.type) %}
    {% do drop_relation_if_exists(load_cached_relation(built)) %}
    {% do drop_relation_if_exists(load_cached_relation(backup)) %}
    {% call statement("main") %}
        {{ trickle.trickle_declare_sql(built.include(database=false) | string, query, options) }}
    {% endcall %}
    {% do adapter.rename_relation(old, backup) %}
    {% do adapter.rename_relation(built, old) %}
    {% do adapter.drop_relation(backup) %}
{% endmacro %}


{# Returns false if the table is to stay as it is, though the model has changed. #}
{% macro trickle_update(name, query, options, indexes) %}
    {% set differences = run_query(trickle.trickle_differences_sql(name, query, options)).columns[0].values() | list %}
    {% set present = run_query(trickle.trickle_indexes_sql(name)) %}
    {% if present.columns[1].values() | unique | sort != indexes | unique | sort %}
        {% do differences.append("indexes") %}
    {% endif %}
    {% set choice = "apply" if should_full_refresh() else config.get("on_configuration_change") or "apply" %}
    {% set news = name ~ " differs from its model in: " ~ differences | join(", ") %}
    {% if differences and choice == "fail" %}
        {% do exceptions.raise_fail_fast_error(news ~ ". on_configuration_change is fail.") %}
    {% elif differences and choice == "continue" %}
        {% do exceptions.warn(news ~ ". on_configuration_change is continue, so it is left as it is.") %}
        {% call statement("main") %}{{ trickle.trickle_refresh_sql(name) }}{% endcall %}
        {{ return(false) }}
    {% endif %}

    {# First, since the new rows may not fit them; and apart, since a drop keeps readers out until it commits. #}
    {% for index, definition in present.rows if definition not in indexes %}
        {% call statement("index") %}DROP INDEX {{ index }}{% endcall %}
        {% do adapter.commit() %}
    {% endfor %}
    {% set owned = "SELECT " ~ trickle.trickle_literal(name) ~ "::regclass::oid" %}
    {% set before = run_query(owned).rows[0][0] %}
    {% set dependants = run_query(trickle.trickle_dependants_sql(name)) %}
    {% call statement("main") %}
        {{ (trickle.trickle_rebuild_sql if should_full_refresh() else trickle.trickle_declare_sql)(name, query, options) }}
    {% endcall %}
    {% if run_query(owned).rows[0][0] != before %}
        {% do trickle.trickle_note_dropped(dependants) %}
    {% endif %}
    {{ return(true) }}
{% endmacro %}
