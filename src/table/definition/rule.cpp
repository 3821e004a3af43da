#include "table/definition/rule.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/trees/queries.hpp"
#include "plan/dependencies/purity.hpp"
#include "table/output/consumer.hpp"
#include "pg/catalog/carrier.hpp"
#include "pg/values/json.hpp"
#include "plan/rewrites/settle.hpp"
#include "pg/ddl/dependants.hpp"
#include "table/rollups/rollup.hpp"
#include "feed/capture/restored_methods.hpp"

extern "C" {
#include "catalog/pg_extension.h"
#include "catalog/pg_rewrite.h"
#include "rewrite/rewriteDefine.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::table {

namespace {

/// The entries OLD and NEW, with which the range table of a rule's action starts.
constexpr int placeholders = 2;

bool is_custom(const char *setting) {
    return strcspn(setting, ".") < strcspn(setting, "=");
}

HeapTuple find_rule(Oid table, const char *name = rule_name) {
    return SearchSysCacheCopy2(RULERELNAME, ObjectIdGetDatum(table), CStringGetDatum(name));
}

Form_pg_rewrite form_of(HeapTuple rule) {
    return reinterpret_cast<Form_pg_rewrite>(GETSTRUCT(rule));
}

/// Null if there is no rule.
List *actions_of(Oid table, const char *name = rule_name) {
    HeapTuple rule = find_rule(table, name);
    bool is_null = true;
    Datum actions = rule ? SysCacheGetAttr(RULERELNAME, rule, Anum_pg_rewrite_ev_action, &is_null) : 0;
    return is_null ? NIL : static_cast<List *>(stringToNode(TextDatumGetCString(actions)));
}

/// With them, a table of the query that is called "old" or "new" gets another alias in a dump.
Query *with_placeholders(Oid table, const Query *query) {
    Query *action = pg::copy(query);
    OffsetVarNodes(pg::node(action), placeholders, 0);
    for (const char *name : {"new", "old"}) {
        RangeTblEntry *entry = makeNode(RangeTblEntry);
        entry->relid = table;
        entry->relkind = RELKIND_RELATION;
        entry->rellockmode = AccessShareLock;
        entry->alias = entry->eref = makeAlias(name, NIL);
        action->rtable = lcons(entry, action->rtable);
    }
    return action;
}

Query *without_placeholders(Query *action) {
    action->rtable = list_copy_tail(action->rtable, placeholders);
    OffsetVarNodes(pg::node(action), -placeholders, 0);
    return action;
}

Query *carrier_action(Oid table) {
    Query *action = pg::make_select();
    pg::add_output(action, pg::carrier_of(pg::reference_to(table)))->resname = pstrdup("definition");
    return action;
}

/// As name=value. A custom setting can be a secret, and without those it has only its name.
pg::Vector<const char *> options_of(const Definition &definition, Snapshot snapshot, bool with_secrets) {
    pg::Vector<const char *> options = {psprintf("schedule=%s", definition.schedule),
                                        psprintf("refresh_mode=%s", mode_names[static_cast<int>(definition.mode)])};
    if (definition.is_suspended)
        options.push_back("status=SUSPENDED");
    if (definition.is_external)
        options.push_back("orchestration_mode=EXTERNAL");
    for (const char *column : definition.key)
        options.push_back(psprintf("key=%s", column));
    if (definition.notify_channel)
        options.push_back(psprintf("notify_channel=%s", definition.notify_channel));
    if (definition.is_fresh)
        options.push_back("reads=FRESH");
    if (definition.frozen)
        options.push_back(psprintf("frozen=%s", definition.frozen));
    if (definition.partition_width)
        options.push_back(psprintf("partition_width=%s", definition.partition_width));
    options.append(rollup_options(definition.table, snapshot));
    for (const char *setting : definition.settings)
        options.push_back(with_secrets || !is_custom(setting) || plan::is_extension_setting(setting)
                              ? setting
                              : pnstrdup(setting, strcspn(setting, "=")));
    options.append(consumer_options(definition.table, snapshot));
    for (const char *source : feed::wal_sources_of(definition.table))
        options.push_back(psprintf("wal_source=%s", source));
    return options;
}

[[noreturn]] void refuse_rule(const char *detail) {
    ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
            errmsg("rule \"%s\" is not the definition of a stream table", rule_name), errdetail("%s", detail),
            errhint("Give the rule another name, or call trickle.create_stream_table()."));
    pg_unreachable();
}

/// Returns whether it is known.
bool take_option(Definition &definition, const char *option) {
    auto value_of = [&](std::string_view name) {
        return std::string_view(option).starts_with(name) && option[name.size()] == '=' ? option + name.size() + 1
                                                                                        : nullptr;
    };
    if (const char *schedule = value_of("schedule")) {
        definition.schedule = schedule;
    } else if (const char *mode = value_of("refresh_mode")) {
        const auto *name = std::ranges::find(mode_names, std::string_view(mode));
        definition.mode = static_cast<RefreshMode>(name - mode_names);
        return name != std::end(mode_names);
    } else if (strcmp(option, "status=SUSPENDED") == 0) {
        definition.is_suspended = true;
    } else if (strcmp(option, "orchestration_mode=EXTERNAL") == 0) {
        definition.is_external = true;
    } else if (strcmp(option, "reads=FRESH") == 0) {
        definition.is_fresh = true;
    } else if (const char *column = value_of("key")) {
        definition.key.push_back(column);
    } else if (const char *channel = value_of("notify_channel")) {
        definition.notify_channel = channel;
        return *channel && strlen(channel) < NAMEDATALEN;
    } else if (const char *frozen = value_of("frozen")) {
        definition.frozen = frozen;
    } else if (const char *width = value_of("partition_width")) {
        definition.partition_width = width;
    } else if (const char *source = value_of("wal_source")) {
        feed::restore_wal_source(definition.table, source);
    } else if (std::ranges::any_of(plan::pinned_settings(), value_of) || is_custom(option)) {
        definition.settings.push_back(option);
    } else {
        return (definition.frozen && restore_rollup_option(definition.table, option)) ||
               restore_consumer_option(definition.table, option);
    }
    return true;
}

} // namespace

void store_rule(Oid table, const Query *query) {
    List *actions = list_make2(carrier_action(table), with_placeholders(table, query));
    Relation catalog = table_open(RewriteRelationId, RowExclusiveLock);
    HeapTuple old = find_rule(table);
    ObjectAddress rule{RewriteRelationId,
                       old ? form_of(old)->oid : GetNewOidWithIndex(catalog, RewriteOidIndexId, Anum_pg_rewrite_oid),
                       0};
    NameData name;
    namestrcpy(&name, rule_name);
    Datum values[Natts_pg_rewrite] = {rule.objectId,
                                      NameGetDatum(&name),
                                      table,
                                      CharGetDatum('0' + CMD_INSERT),
                                      CharGetDatum(RULE_DISABLED),
                                      BoolGetDatum(false),
                                      CStringGetTextDatum(nodeToString(nullptr)),
                                      CStringGetTextDatum(nodeToString(actions))};
    bool nulls[Natts_pg_rewrite] = {};
    HeapTuple tuple = heap_form_tuple(RelationGetDescr(catalog), values, nulls);
    if (old)
        CatalogTupleUpdate(catalog, &old->t_self, tuple);
    else
        CatalogTupleInsert(catalog, tuple);
    table_close(catalog, RowExclusiveLock);

    deleteDependencyRecordsFor(RewriteRelationId, rule.objectId, false);
    recordDependencyOnExpr(&rule, pg::node(actions), NIL, DEPENDENCY_NORMAL);
    SetRelationRuleStatus(table, true);
    CommandCounterIncrement();
    tie_to_rule(table, true);
}

Query *stored_query(Oid table) {
    List *actions = actions_of(table);
    if (list_length(actions) != 2)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream table \"%s\" has lost its query", get_rel_name(table)),
                errhint("Drop it, and create it again."));
    return without_placeholders(lsecond_node(Query, actions));
}

Query *view_query(Oid view) {
    auto *query = linitial_node(Query, actions_of(view, ViewSelectRuleName));
    return pg::views_have_old_and_new ? without_placeholders(query) : query;
}

void drop_view_rule(Oid view) {
    ObjectAddress rule{RewriteRelationId, form_of(find_rule(view, ViewSelectRuleName))->oid, 0};
    deleteDependencyRecordsForClass(RewriteRelationId, rule.objectId, RelationRelationId, DEPENDENCY_INTERNAL);
    CommandCounterIncrement();
    performDeletion(&rule, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
    CommandCounterIncrement();
}

Definition definition_in_rule(Oid table) {
    std::span<Query *> actions = pg::each<Query>(actions_of(table));
    bool is_partitioned = get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE;
    if (actions.size() != 2 || (get_rel_relkind(table) != RELKIND_RELATION && !is_partitioned) ||
        std::ranges::any_of(actions, [](const Query *action) { return action->commandType != CMD_SELECT; }))
        refuse_rule("It must be on a table, and its actions must be two SELECTs.");
    if (rangeTableEntry_used(pg::node(actions[1]), PRS2_OLD_VARNO, 0) ||
        rangeTableEntry_used(pg::node(actions[1]), PRS2_NEW_VARNO, 0))
        refuse_rule("Its query refers to OLD or NEW.");
    List *outputs = pg::outputs_of(actions[0]);
    std::optional<pg::Options> description =
        list_length(outputs) == 1
            ? pg::read_carrier(pg::nth(outputs, 0), psprintf("stream table \"%s\"", get_rel_name(table)))
            : std::nullopt;
    if (!description || !description->has("options"))
        refuse_rule("Its first action must select its options.");

    Definition definition = {.table = table, .schedule = ""};
    pg::Vector<const char *> options = description->strings("options");
    for (const char *option : options)
        if (!take_option(definition, option))
            refuse_rule(psprintf("The option \"%s\" is not known.", option));
    definition.parsed_schedule();
    if (is_partitioned != (definition.partition_width != nullptr))
        refuse_rule("Its options do not say how the table is partitioned.");
    if (!std::ranges::all_of(plan::pinned_settings(), [&](const char *name) { return definition.setting(name); }))
        refuse_rule("A pinned setting is missing.");
    return definition;
}

std::optional<pg::Json> describe_table(Oid table, Snapshot snapshot, bool with_secrets) {
    std::optional<Definition> definition = find_definition(table, snapshot);
    if (!definition)
        return std::nullopt;
    return pg::Json::object({{"options", pg::string_array(options_of(*definition, snapshot, with_secrets))}});
}

void tie_to_rule(Oid table, bool is_tied) {
    // Frozen rows cannot be computed again, so no CASCADE takes them along.
    is_tied = is_tied && !find_rollup(table) && !get_definition(table).frozen;
    if (HeapTuple found = find_rule(table)) {
        ObjectAddress rule{RewriteRelationId, form_of(found)->oid, 0}, owner{RelationRelationId, table, 0};
        for (DependencyType kind : {DEPENDENCY_AUTO, DEPENDENCY_INTERNAL})
            deleteDependencyRecordsForClass(RewriteRelationId, rule.objectId, RelationRelationId, kind);
        recordDependencyOn(&rule, &owner, is_tied ? DEPENDENCY_INTERNAL : DEPENDENCY_AUTO);
    }
    deleteDependencyRecordsForClass(RelationRelationId, table, ExtensionRelationId, DEPENDENCY_NORMAL);
    CommandCounterIncrement();
    if (is_tied)
        pg::depend_on_extension(table, DEPENDENCY_NORMAL);
}

pg::Vector<Oid> tables_using(Oid relation, AttrNumber column) {
    pg::Vector<Oid> tables = pg::readers_of(relation, rule_name, column);
    tables.keep_if([](Oid table) { return find_definition(table).has_value(); });
    return tables;
}

} // namespace trickle::table

TRICKLE_SQL_FUNCTION(trickle_query_of) {
    using namespace trickle::table;
    List *actions = actions_of(PG_GETARG_OID(0));
    if (list_length(actions) != 2)
        PG_RETURN_NULL();
    PG_RETURN_TEXT_P(cstring_to_text(trickle::pg::query_text(without_placeholders(lsecond_node(Query, actions)))));
}
