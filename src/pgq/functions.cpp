// The SQL functions that manage property graphs.
#include "pg/session/arguments.hpp"
#include "audit/audit.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pgq/defaults.hpp"
#include "pgq/graphs.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "tcop/utility.h"
}

namespace trickle::pgq {

TRICKLE_SQL_FUNCTION(trickle_create_property_graph) {
    enum { definition, if_not_exists, or_replace };
    PreventCommandIfReadOnly("create_property_graph()");
    pg::Arguments arguments(fcinfo);
    const char *statement = arguments.string(definition);
    core::Memory &memory = pg::arena();
    ErrorPlace place;
    place.begin(statement);
    core::Graph graph = pg::call_core([&] { return core::parse_graph(statement, dialect(), memory); });
    place.blame(graph.name);
    RangeVar *name = relation_name(graph.name.text);
    Oid schema = RangeVarGetCreationNamespace(name);
    if (isAnyTempNamespace(schema))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a property graph cannot be temporary"),
                errhint("Create it in a permanent schema."));
    Oid view = get_relname_relid(name->relname, schema);
    pg::IfTaken if_taken = arguments.if_taken(if_not_exists, or_replace);
    bool is_skipped = is_graph(view) && if_taken == pg::IfTaken::Skip;
    bool replaces = is_graph(view) && if_taken == pg::IfTaken::Replace;
    if (!is_skipped)
        complete_graph(graph, statement, place);
    place.end();
    if (replaces)
        pg::require_owner(view);
    if (is_skipped)
        ereport(NOTICE, errcode(ERRCODE_DUPLICATE_TABLE),
                errmsg("property graph \"%s\" already exists, skipping", name->relname));
    if (is_skipped || (replaces && is_stored_as(view, graph)))
        PG_RETURN_OID(view);
    store_graph(name, graph, replaces);
    view = get_relname_relid(name->relname, schema);
    audit::record({GetUserId(), "create_property_graph", pg::qualified_name(view), "DONE", {"{}"}});
    PG_RETURN_OID(view);
}

TRICKLE_SQL_FUNCTION(trickle_drop_property_graph) {
    enum { graph, if_exists };
    pg::Arguments arguments(fcinfo);
    RangeVar *name = relation_name(arguments.string(graph));
    if (arguments.flag(if_exists) && !OidIsValid(RangeVarGetRelid(name, NoLock, true))) {
        ereport(NOTICE, errmsg("property graph \"%s\" does not exist, skipping", name->relname));
    } else {
        audit::record(fcinfo);
        pg::run_sql("DROP VIEW %s", pg::qualified_name(readable_graph(name)));
    }
    PG_RETURN_VOID();
}

/// Nulls for a view that only looks like a graph.
TRICKLE_SQL_FUNCTION(trickle_describe_graph) {
    core::Graph graph = {};
    if (!is_graph(PG_GETARG_OID(0)) || pg::attempt_on_data([&] { graph = read_graph(PG_GETARG_OID(0)); }))
        PG_RETURN_NULL();
    pg::Vector<const char *> aliases[2];
    for (const core::Element &element : graph.elements)
        aliases[element.is_edge].push_back(c_string(element.alias.text));
    core::Memory &memory = pg::arena();
    std::string_view statement = pg::call_core([&] { return core::print_graph(graph, dialect(), memory); });
    return pg::result_row(
        fcinfo, {pg::text_array(aliases[0].span()), pg::text_array(aliases[1].span()), pg::varlena_datum(statement)});
}

} // namespace trickle::pgq
