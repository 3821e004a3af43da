#include "table/definition/sources.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/ddl/dependants.hpp"
#include "pg/ddl/followers.hpp"
#include "pg/fence.hpp"
#include "pg/session/process.hpp"
#include "pg/trees/queries.hpp"
#include "pg/values/types.hpp"
#include "table/definition/columns.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/definition/rule.hpp"
#include "table/install.hpp"
#include "table/output/consumer.hpp"
#include "table/refresh/refresh.hpp"
#include "table/refresh/shared.hpp"
#include "table/refresh/storage.hpp"
#include "table/refresh/upstream.hpp"
#include "table/definition/capture.hpp"
#include "table/rollups/safeguards.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::table {

namespace {

/// The user's own words if they still mean the query, for the server's spell out casts to the old types. But a new
/// column could change what a * or a bare name in them stands for.
const char *text_of(const Definition &definition, bool adds_columns) {
    const char *text = nullptr;
    run_as_table(definition, [&] {
        pg::set_locally("client_min_messages", "error");
        pg::set_locally("extra_float_digits", "3");
        text = pg::query_text(stored_query(definition.table));
        if (definition.query_text && !adds_columns)
            pg::peek([&] {
                if (strcmp(pg::query_text(analyze_query(definition.query_text)), text) == 0)
                    text = definition.query_text;
            });
    });
    return text;
}

/// The stream tables that use a column which a command of this kind names, in order of OID.
pg::Vector<Oid> tables_affected(Oid relation, const AlterTableStmt *statement, AlterTableType kind) {
    pg::Vector<Oid> tables;
    for (const AlterTableCmd *command : pg::each<AlterTableCmd>(statement->cmds))
        for (Oid member : pg::oids(command->subtype == kind ? find_all_inheritors(relation, NoLock, nullptr) : NIL))
            if (AttrNumber column = get_attnum(member, command->name); column > 0)
                for (Oid table : tables_using(member, column))
                    tables.intern(table);
    std::ranges::sort(tables);
    return tables;
}

/// They may be all that keeps an old type or table from being dropped. The next refresh reinitializes.
void discard_stages(Oid table) {
    State state = get_state(table);
    state.fingerprint = 0;
    store_state(state);
    drop_arrangements(table);
    stop_sharing(table);
    CacheInvalidateRelcacheByRelid(table);
    CommandCounterIncrement();
}

void take_back(Definition definition) {
    Query *query = nullptr;
    ErrorData *error = pg::attempt([&] {
        run_as_table(definition, [&] {
            query = analyze_query(definition.query_text);
            column_definitions(query);
        });
        definition.is_set_aside = false;
        store_definition(definition);
        store_rule(definition.table, query);
        require_mode(compile(definition.table));
    });
    if (error && pg::is_busy(error))
        ReThrowError(error);
    if (error)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot change the type of a column that stream table \"%s\" uses: %s",
                       get_rel_name(definition.table), error->message),
                errhint("First give it a query that suits both types, with trickle.alter_stream_table(), or drop it."));
    discard_stages(definition.table);
    fit_columns(definition, query, Naming::AsInTable);
}

const char *prepare_for_swap(Oid table) {
    // The writers of an IMMEDIATE table take its lock after that of its source.
    if (find_definition(table).value_or(Definition{}).mode != RefreshMode::Immediate)
        lock_table(table);
    std::optional<Definition> definition = find_definition(table);
    bool is_meant = false;
    if (definition)
        pg::peek([&] { is_meant = text_of(*definition, false) == definition->query_text; });
    return is_meant ? definition->query_text : nullptr;
}

Query *query_after(const Definition &definition, pg::Swaps swaps, const char *words) {
    const Query *old = stored_query(definition.table);
    Query *query = nullptr;
    run_as_table(definition, [&] {
        // A * in them may stand for other columns now.
        if (!words || pg::attempt_on_data([&] { query = analyze_query(words); }) ||
            !pg::is_successor(query, old, swaps))
            query = pg::analyze_portable(pg::portable_text(old), swaps);
        column_definitions(query);
    });
    return query;
}

/// Only a table that is IMMEDIATE or gets other columns is refreshed here, so that a swap is as quick as without us.
void follow_swaps(Oid table, const pg::Migration &migration) {
    pg::Vector<pg::Swap> swaps;
    // Under the old name, the table would read itself.
    for (pg::Swap swap : migration.swaps)
        if (!pg::is_built_on(swap.to, table))
            swaps.push_back(swap);
    if (swaps.empty() || !find_definition(table))
        return;
    lock_table(table);
    Definition definition = get_definition(table);
    // A query that it has been given since then names what it is meant to read.
    if (migration.words && !pg::is_same_text(migration.words, definition.query_text))
        return;
    pg::Vector<Oid> filled = filled_tables();
    before_redefinition(table);
    Query *query = query_after(definition, swaps.span(), migration.words);
    if (!has_same_columns(table, query, Naming::AsInTable))
        refuse_if_consumed(table, "follow a change of a column's type");
    store_rule(table, query);
    // The fingerprint covers what views mean, but not which table stands where in the query.
    auto is_of_views = [](pg::Swap swap) {
        return get_rel_relkind(swap.from) == RELKIND_VIEW && get_rel_relkind(swap.to) == RELKIND_VIEW;
    };
    if (!std::ranges::all_of(swaps, is_of_views) || compile(table).fingerprint != get_state(table).fingerprint)
        discard_stages(table);
    require_mode(compile(table));
    fit_columns(definition, query, Naming::AsInTable);
    leave_old_sources(compile(table));
    subscribe_to_sources(compile(table));
    refill(filled.span());
    if (definition.is_maintained() && filled.contains(table)) {
        Request request{table, Upstream::Joined, Initiator::Writer};
        refresh(request);
    }
}

const pg::Follower table_follower = {.kind = "stream table",
                                     .users_of = [](Oid relation) { return tables_using(relation); },
                                     .name_of = [](Oid table) -> const char * { return get_rel_name(table); },
                                     .follow = follow_swaps,
                                     .prepare = prepare_for_swap};

bool stores_type(Oid relation, Oid type) {
    return pg::exists(relation) && std::ranges::any_of(pg::live_columns(relation), [&](Form_pg_attribute column) {
               return pg::contains_type(column->atttypid, type);
           });
}

/// Whether an arrangement of the table's, or one that it shares, stores values of the type.
bool keeps_type(Oid table, Oid type) {
    return std::ranges::any_of(
               arrangements_of(table),
               [&](const Arrangement &own) { return own.relation != table && stores_type(own.relation, type); }) ||
           std::ranges::any_of(feed::subscriptions_of(table), [&](const feed::Subscription &each) {
               return is_shared_arrangement(each.source) &&
                      (stores_type(each.source, type) || keeps_type(each.source, type));
           });
}

} // namespace

void set_queries_aside(Oid relation, const AlterTableStmt *statement) {
    pg::Vector<Oid> tables = tables_affected(relation, statement, AT_AlterColumnType);
    pg::Vector<Oid> losing_columns = tables_affected(relation, statement, AT_DropColumn);
    bool adds_columns =
        std::ranges::count(pg::each<AlterTableCmd>(statement->cmds), AT_AddColumn, &AlterTableCmd::subtype) > 0;
    // The server refuses to drop a column that is used, or with CASCADE drops the table.
    for (Oid table : tables)
        if (!losing_columns.contains(table))
            set_query_aside(table, adds_columns);
}

void set_query_aside(Oid table, bool adds_columns) {
    lock_table(table);
    std::optional<Definition> definition = find_definition(table);
    if (!definition)
        return;
    refuse_if_consumed(table, "follow a change of a column's type");
    before_redefinition(table);
    definition->query_text = text_of(*definition, adds_columns);
    definition->is_set_aside = true;
    store_definition(*definition);
    store_rule(table, pg::make_select());
}

void take_queries_back() {
    pg::Vector<Oid> filled = filled_tables();
    for (const Definition &listed : all_definitions())
        // Changing one table's columns brings us here again, and that may have seen to this one.
        if (std::optional<Definition> definition = listed.is_set_aside ? find_definition(listed.table) : std::nullopt;
            definition && definition->is_set_aside)
            take_back(*definition);
    // Only the outermost command is not, and only after it do all the tables have their columns.
    if (!InSecurityRestrictedOperation())
        refill(filled.span());
}

void release_row_type(Oid relation) {
    for (Oid member : pg::oids(find_all_inheritors(relation, NoLock, nullptr))) {
        Oid type = get_rel_type_id(member);
        auto is_stored = [](Oid of) { return !pg::dependants_of({TypeRelationId, of, 0}, RelationRelationId).empty(); };
        for (const Definition &definition :
             is_stored(type) || is_stored(get_array_type(type)) ? all_definitions() : pg::Vector<Definition>())
            if (keeps_type(definition.table, type)) {
                lock_table(definition.table);
                discard_stages(definition.table);
            }
    }
}

void install_swaps() {
    // First, while the old table is still a source.
    pg::add_follower(capture_follower);
    pg::add_follower(table_follower);
}

} // namespace trickle::table
