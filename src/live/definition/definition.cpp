#include "live/definition/definition.hpp"

#include "core/hash.hpp"
#include "live/definition/rules.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/trees/queries.hpp"
#include "pg/session/roles.hpp"
#include "plan/dependencies/purity.hpp"
#include "pg/values/json.hpp"
#include "pg/catalog/carrier.hpp"
#include "pg/ddl/dependants.hpp"
#include "pg/trees/reanalysis.hpp"

extern "C" {
#include "utils/catcache.h"
}

namespace trickle::live {

namespace {

using pg::Json;

bool is_pinned(const char *name) {
    return std::ranges::any_of(plan::pinned_settings(), [&](const char *own) { return pg_strcasecmp(own, name) == 0; });
}

void read_options(Definition &definition) {
    constexpr int second = 1000, minute = 60 * second, hours_in_a_week = 168, max_scope_settings = 16,
                  max_replay = 100'000;
    const pg::Options &options = definition.options;
    auto time = [&](const char *key, int otherwise) {
        return core::millisecond * options.milliseconds(key, otherwise, hours_in_a_week);
    };
    definition.scope_settings = options.strings("scope_settings");
    for (const char *name : definition.scope_settings)
        if (!(pg::is_custom_setting(name) || is_pinned(name)) || pg_strcasecmp(name, "search_path") == 0 ||
            definition.scope_settings.size() > max_scope_settings)
            pg::Options::refuse("scope_settings", "Name up to 16 custom settings, such as app.tenant, or settings "
                                                  "that change results, such as TimeZone.");
    if ((definition.max_limit = options.integer("max_limit", 0)) > max_rows)
        pg::Options::refuse("max_limit", psprintf("Give at most %d.", max_rows));
    if ((definition.replay_events = options.integer("replay_events", 1000)) > max_replay)
        pg::Options::refuse("replay_events", psprintf("Give at most %d.", max_replay));
    definition.timeout_milliseconds = options.milliseconds("timeout", 10 * second);
    definition.token_ttl = time("token_ttl", 60 * minute);
    definition.idle_timeout = time("idle_timeout", 10 * minute);
    if (options.has("repair_interval"))
        definition.repair_interval = time("repair_interval", 0);
}

Query *describing_statement(const Definition &definition) {
    Json description = Json::object({{"query", Json::string(definition.text)},
                                     {"key", pg::string_array(definition.key)},
                                     {"options", definition.options.json()},
                                     {"settings", pg::string_array(definition.settings)},
                                     {"graph_elements", pg::string_array(definition.graph_elements)}});
    Query *statement = pg::make_select();
    pg::add_output(statement, pg::carrier_of(pg::carried_text(description)))->resname = pstrdup("live_query");
    return statement;
}

/// As pg_proc has it.
struct Signature {
    Oid result;
    oidvector *inputs;
    Datum types;
    Datum modes;
    Datum names;
};

/// The server replaces a function only by one with the same signature, and a new one would not have the grants.
void change_signature(const Definition &definition, const Signature &signature) {
    int columns[] = {Anum_pg_proc_prorettype,     Anum_pg_proc_pronargs,    Anum_pg_proc_proargtypes,
                     Anum_pg_proc_proallargtypes, Anum_pg_proc_proargmodes, Anum_pg_proc_proargnames};
    Datum values[] = {signature.result,
                      Int16GetDatum(signature.inputs->dim1),
                      PointerGetDatum(signature.inputs),
                      signature.types,
                      signature.modes,
                      signature.names};
    bool nulls[std::size(columns)] = {};
    HeapTuple old = SearchSysCacheCopy1(PROCOID, definition.function);
    auto has = [&](int column, Datum value) {
        bool is_null;
        Datum own = SysCacheGetAttr(PROCOID, old, static_cast<AttrNumber>(column), &is_null);
        return !is_null && datum_image_eq(own, value, false, -1);
    };
    if (has(Anum_pg_proc_proallargtypes, signature.types) && has(Anum_pg_proc_proargnames, signature.names))
        return;
    if (!pg::dependants_of({ProcedureRelationId, definition.function, 0}, InvalidOid).empty())
        ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                errmsg("cannot change the columns or parameters of live query \"%s\", whose function is in use",
                       definition.name),
                errhint("Drop what calls %s, and create it again afterwards.", format_procedure(definition.function)));
    Relation catalog = table_open(ProcedureRelationId, RowExclusiveLock);
    CatalogTupleUpdate(
        catalog, &old->t_self,
        heap_modify_tuple_by_cols(old, RelationGetDescr(catalog), std::size(columns), columns, values, nulls));
    table_close(catalog, RowExclusiveLock);
    CommandCounterIncrement();
}

[[noreturn]] void refuse_function(Oid function) {
    ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
            errmsg("function %s is not the definition of a live query", format_procedure(function)),
            errhint("Drop it, and call trickle.create_live_query()."));
    pg_unreachable();
}

} // namespace

Oid find_function(const char *name) {
    Oid schema = get_namespace_oid(live_schema, false), found = InvalidOid;
    CatCList *functions = SearchSysCacheList1(PROCNAMEARGSNSP, CStringGetDatum(name));
    for (CatCTup *entry : std::span(functions->members, functions->n_members))
        // Only a superuser can add an overload, and it does not take the first one's place.
        if (const auto &form = pg::form_of<FormData_pg_proc>(&entry->tuple); form.pronamespace == schema &&
                                                                             strcmp(NameStr(form.proname), name) == 0 &&
                                                                             (!OidIsValid(found) || form.oid < found))
            found = form.oid;
    ReleaseSysCacheList(functions);
    return found;
}

Definition definition_in(Oid function) {
    HeapTuple tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));
    bool has_no_body = true;
    Datum stored = tuple ? SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_prosqlbody, &has_no_body) : 0;
    const char *body = has_no_body ? "<>" : TextDatumGetCString(stored);
    auto *tree = static_cast<Node *>(stringToNode(body));
    std::span<Query *> statements =
        pg::each<Query>(tree && IsA(tree, List) ? linitial_node(List, castNode(List, tree)) : NIL);
    if (statements.size() != 2 || statements[0]->commandType != CMD_SELECT ||
        statements[1]->commandType != CMD_SELECT || statements[0]->targetList == NIL)
        refuse_function(function);
    const auto &form = pg::form_of<FormData_pg_proc>(tuple);
    std::optional<pg::Options> carried = pg::read_carrier(pg::nth(pg::outputs_of(statements[0]), 0),
                                                          psprintf("live query \"%s\"", NameStr(form.proname)));
    if (!carried)
        refuse_function(function);
    const pg::Options &description = *carried;
    Definition definition{.name = NameStr(form.proname),
                          .function = function,
                          .owner = form.proowner,
                          .fingerprint = core::hash_bytes(body),
                          .query = statements[1],
                          .text = description.string("query"),
                          .key = description.strings("key"),
                          .options = description.object("options"),
                          .settings = description.strings("settings"),
                          .graph_elements = description.strings("graph_elements")};
    definition.parameter_types.append(std::span(form.proargtypes.values, form.pronargs));
    for (const char *setting : plan::pinned_settings())
        if (!pg::setting_in(definition.settings.span(), setting))
            refuse_function(function);
    read_options(definition);
    check_shape(definition);
    return definition;
}

Definition get_definition(const char *name) {
    Oid function = find_function(name);
    if (!OidIsValid(function))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("live query \"%s\" does not exist", name),
                errhint("The view trickle.live_queries lists those that you may subscribe to."));
    return definition_in(function);
}

bool is_same_definition(const Definition &stored, Definition other) {
    read_options(other);
    auto limits = [](const Definition &d) {
        return std::tie(d.max_limit, d.replay_events, d.timeout_milliseconds, d.token_ttl, d.idle_timeout,
                        d.repair_interval);
    };
    return limits(stored) == limits(other) && std::ranges::equal(stored.key, other.key, pg::is_same_text) &&
           std::ranges::equal(stored.scope_settings, other.scope_settings, pg::is_same_text) &&
           std::ranges::equal(stored.parameter_types, other.parameter_types) &&
           pg::is_same_query(stored.query, other.query);
}

void store_function(Definition &definition) {
    read_options(definition);
    check_shape(definition);
    pg::Vector<Oid> types = definition.parameter_types.copy();
    pg::Vector<const char *> names;
    pg::Vector<Datum> modes;
    for (int i = 1; i <= types.size(); i++) {
        names.push_back(psprintf("parameter_%d", i));
        modes.push_back(CharGetDatum(PROARGMODE_IN));
    }
    for (const TargetEntry *column : columns_of(definition.query)) {
        types.push_back(exprType(pg::node(column->expr)));
        names.push_back(column->resname);
        modes.push_back(CharGetDatum(PROARGMODE_TABLE));
    }
    Signature signature = {
        columns_of(definition.query).size() == 1 ? types.back() : RECORDOID,
        buildoidvector(definition.parameter_types.begin(), definition.parameter_types.size()),
        pg::oid_array(types.span()),
        PointerGetDatum(construct_array(modes.begin(), modes.size(), CHAROID, 1, true, TYPALIGN_CHAR)),
        pg::text_array(names.span())};
    bool replaces = OidIsValid(definition.function);
    if (replaces)
        change_signature(definition, signature);
    Oid function =
        pg::create_sql_function(definition.name, get_namespace_oid(live_schema, false), signature.result,
                                signature.inputs, signature.types, signature.modes, signature.names,
                                list_make2(describing_statement(definition), pg::copy(definition.query)), replaces);
    CommandCounterIncrement();
    if (!replaces)
        pg::run_as_extension_owner(
            [&] { pg::run_sql("REVOKE ALL ON FUNCTION %s FROM PUBLIC", format_procedure_qualified(function)); });
    definition = definition_in(function);
}

void require_grant(const Definition &definition) {
    if (!pg::may_execute(definition.function, GetUserId()))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for live query \"%s\"", definition.name),
                errhint("Its owner can GRANT EXECUTE ON FUNCTION %s.",
                        quote_qualified_identifier(live_schema, definition.name)));
}

} // namespace trickle::live
