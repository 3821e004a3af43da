#include "table/retype.hpp"

#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "pg/queries.hpp"
#include "table/columns.hpp"
#include "table/consumer.hpp"
#include "table/lifecycle.hpp"
#include "table/rule.hpp"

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
    State state = get_state(definition.table);
    state.fingerprint = 0;
    store_state(state);
    // They may be all that keeps the old type from being dropped.
    drop_arrangements(definition.table);
    fit_columns(definition, query, Naming::AsInTable);
}

} // namespace

void set_queries_aside(Oid relation, const AlterTableStmt *statement) {
    pg::Vector<Oid> tables = tables_affected(relation, statement, AT_AlterColumnType);
    pg::Vector<Oid> losing_columns = tables_affected(relation, statement, AT_DropColumn);
    bool adds_columns =
        std::ranges::count(pg::each<AlterTableCmd>(statement->cmds), AT_AddColumn, &AlterTableCmd::subtype) > 0;
    for (Oid table : tables) {
        // The server refuses that, or with CASCADE drops the table.
        if (losing_columns.contains(table))
            continue;
        lock_table(table);
        std::optional<Definition> definition = find_definition(table);
        if (!definition)
            continue;
        refuse_if_consumed(table, "follow a change of a column's type");
        definition->query_text = text_of(*definition, adds_columns);
        definition->is_set_aside = true;
        store_definition(*definition);
        store_rule(definition->table, pg::make_select());
    }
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

} // namespace trickle::table
