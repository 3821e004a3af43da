// Creating, replacing, dropping and describing live queries, and taking them through migrations.
#include "live/definition/lifecycle.hpp"

#include "live/worker/capture.hpp"
#include "live/worker/signals.hpp"
#include "audit/audit.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pgq/analyze.hpp"
#include "plan/dependencies/purity.hpp"
#include "pg/session/arguments.hpp"
#include "table/refresh/refresh.hpp"
#include "plan/limits.hpp"
#include "pg/ddl/dependants.hpp"
#include "live/definition/rules.hpp"
#include "plan/dependencies/settings.hpp"

namespace trickle::live {

namespace {

/// Unlike a policy, which may come later, the query itself can be held to this.
void require_repeatable(const Query *query) {
    const char *cause = plan::volatile_call_in(query);
    pg::each_node(query, [&](Node *node, int) {
        if (IsA(node, TableSampleClause))
            cause = "TABLESAMPLE";
        if (IsA(node, RangeTblEntry) && castNode(RangeTblEntry, node)->rtekind == RTE_RELATION &&
            get_rel_persistence(castNode(RangeTblEntry, node)->relid) == RELPERSISTENCE_TEMP)
            cause = "a temporary table";
        if (const char *name = plan::session_function_at(node))
            cause = name;
    });
    if (cause)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a live query cannot use %s", cause),
                errhint("Its result must depend only on permanent tables, its parameters and the subscriber's scope."));
}

/// The aliases that the query uses. Raises unless those that the options name, if any, are in its graphs and cover
/// them.
pg::Vector<const char *> graph_elements_of(std::span<const core::GraphTable> calls, const pg::Options &options) {
    pg::Vector<const char *> named = options.strings("elements"), used;
    for (const char *alias : named)
        if (std::ranges::none_of(calls, [&](const core::GraphTable &call) { return call.graph->element(alias); }))
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                    errmsg("no property graph of the query has an element table \"%s\"", alias),
                    errhint("The view trickle.property_graphs lists each graph's aliases."));
    for (const core::GraphTable &call : calls)
        for (const core::Element *element : call.tables) {
            std::string_view alias = element->alias.text;
            if (options.has("elements") && std::ranges::find(named, alias) == named.end())
                ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                        errmsg("the query uses element table \"%s\", which the option \"elements\" does not name",
                               pgq::c_string(alias)),
                        errhint("Add it there, or narrow the pattern with labels."));
            if (std::ranges::find(used, alias) == used.end())
                used.push_back(pgq::c_string(alias));
        }
    return used;
}

Definition definition_from(const char *name, const char *text, const pg::Vector<const char *> &key,
                           const pg::Options &options) {
    pgq::ParameterTypes parameters;
    pgq::Analyzed analyzed = pgq::analyze(text, &parameters);
    if (analyzed.query == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a live query must be a single SELECT"),
                errhint("Pass one SELECT statement, without INTO."));
    require_repeatable(analyzed.query);
    Definition definition{.name = name,
                          .query = analyzed.query,
                          .text = text,
                          .key = key,
                          .options = options,
                          .settings = table::current_settings(),
                          .graph_elements = graph_elements_of(analyzed.graph_tables, options)};
    for (Oid type : std::span(parameters.types, parameters.count))
        if (!OidIsValid(definition.parameter_types.push_back(type)) || type == UNKNOWNOID)
            ereport(ERROR, errcode(ERRCODE_INDETERMINATE_DATATYPE),
                    errmsg("could not determine the type of parameter $%d", definition.parameter_types.size()),
                    errhint("Number the parameters from $1 with no gap, and cast any that is unclear, as in $1::int."));
    return definition;
}

void define(Definition definition) {
    plan::check_view_expansion(definition.query);
    store_function(definition);
    Footprint footprint = footprint_of(definition, {});
    if (OidIsValid(footprint.forbidden))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied to capture the changes of table \"%s\"", get_rel_name(footprint.forbidden)),
                errhint("Grant TRIGGER on it to the live query's owner."));
    if (footprint.polled_for && !definition.repair_interval)
        ereport(NOTICE,
                errmsg("live query \"%s\" is requeried every second, because it depends on %s", definition.name,
                       footprint.polled_for),
                errhint("The option \"repair_interval\" sets another period."));
    std::optional<State> old = find_state(definition.name);
    State state = old ? *old : add_state(definition);
    state.polled_for = footprint.polled_for;
    state.guards = footprint.guards;
    store_state(state);
    capture(definition, state, footprint);
    call_worker_at_commit(definition.name);
}

template <class Work>
void run_as_creator(const Definition &definition, Work work) {
    pg::run_as(definition.owner, [&] {
        for (const char *name : plan::pinned_settings())
            pg::set_locally(name, pg::setting_in(definition.settings.span(), name));
        pg::set_locally("client_min_messages", "warning");
        work();
    });
}

pg::Vector<Oid> queries_using(Oid relation) {
    pg::Vector<Oid> functions = pg::dependants_of({RelationRelationId, relation, 0}, ProcedureRelationId);
    functions.keep_if([](Oid function) {
        return find_function(get_func_name(function)) == function &&
               !pg::attempt_on_data([&] { definition_in(function); });
    });
    return functions;
}

const char *words_of(Oid function) {
    Definition stored = definition_in(function);
    bool is_meant = false;
    pg::peek([&] {
        run_as_creator(stored, [&] {
            Definition said = definition_from(stored.name, stored.text, stored.key, stored.options);
            is_meant = pg::is_same_query(said.query, stored.query);
        });
    });
    return is_meant ? stored.text : nullptr;
}

void follow_migration(Oid function, const pg::Migration &migration) {
    if (const char *name = get_func_name(function))
        pg::lock(pg::Lock::Live, lock_number(name), ExclusiveLock);
    if (get_func_name(function) == nullptr)
        return;
    Definition definition = definition_in(function);
    // A query that it has been given since then names what it is meant to read.
    if (migration.words && !pg::is_same_text(migration.words, definition.text))
        return;
    run_as_creator(definition, [&] {
        std::optional<Definition> said;
        if (migration.words)
            pg::attempt_on_data(
                [&] { said = definition_from(definition.name, migration.words, definition.key, definition.options); });
        // In the user's words, a parameter gets the new type of its column.
        if (said && pg::is_successor(said->query, definition.query, migration.swaps)) {
            definition.query = said->query;
            definition.parameter_types = said->parameter_types;
        } else {
            definition.query =
                pg::analyze_portable(migration.text ? migration.text : pg::portable_text(definition.query),
                                     migration.swaps, definition.parameter_types.span());
        }
        require_repeatable(definition.query);
        define(definition);
    });
}

} // namespace

const pg::Follower query_follower = {
    .kind = "live query",
    .users_of = queries_using,
    .name_of = [](Oid function) -> const char * { return get_func_name(function); },
    .follow = follow_migration,
    .prepare = words_of,
    .holder_of =
        [](Oid function) {
            return ObjectAddress{ProcedureRelationId, function, 0};
        },
    .query_of = [](Oid function) -> const Query * { return definition_in(function).query; }};

TRICKLE_SQL_FUNCTION(trickle_create_live_query) {
    enum { name, query, key, options, if_not_exists, or_replace };
    table::require_writable("create_live_query()");
    require_worker();
    pg::Arguments arguments(fcinfo);
    const char *own_name = arguments.new_name(name);
    pg::Vector<const char *> columns =
        arguments.has(key) ? pg::text_array_items(arguments.get(key)) : pg::Vector<const char *>();
    if (columns.contains(nullptr))
        arguments.refuse(key, "a column name is null", "Name each column of the key once.");
    pg::IfTaken if_taken = arguments.if_taken(if_not_exists, or_replace);
    auto said = [&] {
        return definition_from(own_name, arguments.string(query), columns, arguments.options(options, live_options));
    };
    // The lock would hold up its requeries.
    if (Oid function = find_function(own_name); OidIsValid(function) && if_taken == pg::IfTaken::Replace) {
        if (!pg::owns(ProcedureRelationId, function))
            aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_FUNCTION, own_name);
        if (is_same_definition(definition_in(function), said()))
            PG_RETURN_VOID();
    }
    pg::lock(pg::Lock::Live, lock_number(own_name), ExclusiveLock);
    Oid function = find_function(own_name);
    if (OidIsValid(function) && if_taken != pg::IfTaken::Replace) {
        pg::report_taken("live query", own_name, if_taken == pg::IfTaken::Skip);
        PG_RETURN_VOID();
    }
    audit::record(fcinfo);
    // A query of this name may have been renamed a moment ago.
    forget(own_name);
    Definition definition = said();
    definition.function = function;
    check_order(definition);
    define(definition);
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_live_query) {
    enum { name, if_exists };
    table::require_writable("drop_live_query()");
    pg::Arguments arguments(fcinfo);
    if (Oid function = find_function(arguments.string(name)); OidIsValid(function)) {
        audit::record(fcinfo);
        pg::run_sql("DROP FUNCTION %s", format_procedure_qualified(function));
    } else if (arguments.flag(if_exists)) {
        ereport(NOTICE, errmsg("live query \"%s\" does not exist, skipping", arguments.string(name)));
    } else {
        get_definition(arguments.string(name));
    }
    PG_RETURN_VOID();
}

/// Nulls for a function that is no live query.
TRICKLE_SQL_FUNCTION(trickle_describe_live_query) {
    std::optional<Definition> found;
    if (pg::attempt_on_data([&] { found = definition_in(PG_GETARG_OID(0)); }))
        PG_RETURN_NULL();
    return pg::result_row(fcinfo,
                          {pg::text_or_null(found->text), pg::text_array(found->key.span()), found->options.datum(),
                           found->is_graph() ? pg::text_array(found->graph_elements.span()) : pg::NullableValue()});
}

} // namespace trickle::live
