// The SQL functions that create, drop and describe live queries.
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
        if (IsA(node, SQLValueFunction) && castNode(SQLValueFunction, node)->op == SVFOP_SESSION_USER)
            cause = "session_user";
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

void create(Definition definition) {
    plan::check_view_expansion(definition.query);
    create_function(definition);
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
    State state = add_state(definition);
    state.polled_for = footprint.polled_for;
    state.guards = footprint.guards;
    store_state(state);
    capture(definition, state, footprint);
    call_worker_at_commit(definition.name);
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_create_live_query) {
    enum { name, query, key, options, if_not_exists };
    table::require_writable("create_live_query()");
    require_worker();
    pg::Arguments arguments(fcinfo);
    const char *own_name = arguments.new_name(name);
    pg::Vector<const char *> columns =
        arguments.has(key) ? pg::text_array_items(arguments.get(key)) : pg::Vector<const char *>();
    if (columns.contains(nullptr))
        arguments.refuse(key, "a column name is null", "Name each column of the key once.");
    pg::lock(pg::Lock::Live, lock_number(own_name), ExclusiveLock);
    if (OidIsValid(find_function(own_name))) {
        pg::report_taken("live query", own_name, arguments.flag(if_not_exists));
        PG_RETURN_VOID();
    }
    audit::record(fcinfo);
    // A query of this name may have been renamed a moment ago.
    forget(own_name);
    create(definition_from(own_name, arguments.string(query), columns, arguments.options(options, live_options)));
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
