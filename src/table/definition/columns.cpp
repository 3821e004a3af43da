#include "table/definition/columns.hpp"

#include "engine/storage/arrangement.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/trees/queries.hpp"
#include "pg/session/snapshots.hpp"
#include "table/output/consumer.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/definition/rule.hpp"
#include "table/refresh/state.hpp"

extern "C" {
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
}

namespace trickle::table {

namespace {

pg::ColumnType type_of(const ColumnDef *column) {
    return {column->typeName->typeOid, column->typeName->typemod, column->collOid};
}

/// Whether the value is also one of that type, which prints it the same.
bool is_value_of(pg::ColumnType type, Datum value, Oid own_type) {
    auto print = [](Datum datum, Oid of) {
        Oid output;
        bool is_varlena;
        getTypeOutputInfo(of, &output, &is_varlena);
        return OidOutputFunctionCall(output, datum);
    };
    Oid input, parameter;
    getTypeInputInfo(type.type, &input, &parameter);
    char *text = print(value, own_type);
    bool is_same = false;
    pg::attempt_on_data([&] {
        is_same =
            strcmp(print(OidInputFunctionCall(input, pstrdup(text), parameter, type.typmod), type.type), text) == 0;
    });
    return is_same;
}

/// Their key cannot stay, since the new type has no such value.
void delete_rows_outside(Oid table, const ColumnDef *column) {
    AttrNumber number = get_attnum(table, column->colname);
    Oid own_type = get_atttype(table, number);
    pg::push_statement_snapshot();
    engine::Writer writer(table);
    writer.remove_if([&](TupleTableSlot *row) {
        bool is_null;
        return !is_value_of(type_of(column), slot_getattr(row, number, &is_null), own_type);
    });
    writer.finish();
    PopActiveSnapshot();
}

/// Invalid unless the column is in it.
Oid primary_key_with(Oid table, const char *column) {
    Oid constraint;
    Bitmapset *columns = get_primary_key_attnos(table, true, &constraint);
    return bms_is_member(get_attnum(table, column) - FirstLowInvalidHeapAttributeNumber, columns) ? constraint
                                                                                                  : InvalidOid;
}

/// Whether foreign keys refer to the table, but none to this constraint.
bool is_referred_to_otherwise(Oid table, Oid constraint) {
    Relation relation = table_open(table, AccessShareLock);
    pg::Vector<engine::Locator> keys = engine::unique_keys(relation);
    keys.keep_if([&](const engine::Locator &key) { return engine::is_referred_to(relation, key.index); });
    table_close(relation, NoLock);
    return !keys.empty() && std::ranges::count(keys, get_constraint_index(constraint), &engine::Locator::index) == 0;
}

/// Runs `give(type)`, which leaves nulls in the column until the next fill. A domain may forbid those, so the column
/// gets its base type, and is then relabelled.
template <class Give>
void give_type_with_nulls(Oid table, const ColumnDef *column, Give give) {
    pg::ColumnType type = type_of(column), base = type;
    base.type = getBaseTypeAndTypmod(type.type, &base.typmod);
    give(base);
    if (base.type != type.type)
        pg::relabel_column(table, get_attnum(table, column->colname), type);
}

/// The rows are stale, but as long as they stay, so does what refers to them.
void change_type(Oid table, const ColumnDef *column) {
    const char *name = quote_identifier(column->colname);
    auto alter = [&](pg::ColumnType type, const char *value) {
        pg::run_sql("ALTER TABLE %s ALTER %s TYPE %s USING %s::%s", pg::qualified_name(table), name,
                    pg::declared_type(type), value, pg::declared_type({type.type, type.typmod}));
    };
    for (const char *value : {name, static_cast<const char *>(psprintf("%s::pg_catalog.text", name))})
        if (!pg::attempt_on_data([&] { alter(type_of(column), value); }))
            return;
    if (Oid key = primary_key_with(table, column->colname); OidIsValid(key) && !is_referred_to_otherwise(table, key)) {
        delete_rows_outside(table, column);
        return alter(type_of(column), psprintf("%s::pg_catalog.text", name));
    } else if (OidIsValid(key)) {
        // The rows are known by that other key until the next fill adds this one again.
        pg::run_sql("ALTER TABLE %s DROP CONSTRAINT %s, REPLICA IDENTITY FULL", pg::qualified_name(table),
                    quote_identifier(get_constraint_name(key)));
        pg::run_sql("ALTER TABLE %s ALTER %s DROP NOT NULL", pg::qualified_name(table), name);
    }
    if (ErrorData *error = pg::attempt_on_data(
            [&] { give_type_with_nulls(table, column, [&](pg::ColumnType type) { alter(type, "NULL"); }); }))
        ereport(
            ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("cannot change the type of column \"%s\" of stream table \"%s\": %s", column->colname,
                   get_rel_name(table), error->message),
            errdetail("%s",
                      error->detail
                          ? error->detail
                          : "Its values cannot be converted, so it has to be null until the table is filled again."),
            errhint("Drop what is in the way, and add it again afterwards."));
}

/// Returns whether it changed any.
bool change_columns(Oid table, std::span<ColumnDef *> wanted) {
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    auto [stale, missing] =
        std::ranges::mismatch(present, wanted, [](Form_pg_attribute column, const ColumnDef *other) {
            return namestrcmp(&column->attname, other->colname) == 0 && !column->attgenerated;
        });
    bool has_changed = stale != present.end() || missing != wanted.end();
    for (Form_pg_attribute column : std::span(stale, present.end())) {
        const char *name = NameStr(column->attname);
        ereport(
            NOTICE, errmsg("dropping column \"%s\" of stream table \"%s\"", name, get_rel_name(table)),
            errdetail("Its indexes, constraints and grants go with it, even if the query has a column of that name."),
            errhint("Columns are kept up to the first one whose name differs from the query's."));
        pg::run_sql("ALTER TABLE %s DROP %s", pg::qualified_name(table), quote_identifier(name));
    }
    for (int i = 0; i < stale - present.begin(); i++)
        if (pg::ColumnType::of(present[i]) != type_of(wanted[i])) {
            change_type(table, wanted[i]);
            has_changed = true;
        }
    for (const ColumnDef *column : std::span(missing, wanted.end()))
        give_type_with_nulls(table, column, [&](pg::ColumnType type) {
            pg::run_sql("ALTER TABLE %s ADD %s %s", pg::qualified_name(table), quote_identifier(column->colname),
                        pg::declared_type(type));
        });
    return has_changed;
}

} // namespace

List *column_definitions(const Query *query) {
    List *columns = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList)) {
        if (entry->resjunk)
            continue;
        pg::ColumnType type = pg::ColumnType::of(pg::node(entry->expr));
        if (!OidIsValid(type.collation) && type_is_collatable(type.type))
            ereport(ERROR, errcode(ERRCODE_INDETERMINATE_COLLATION),
                    errmsg("could not determine the collation of column \"%s\"", entry->resname),
                    errhint("Add a COLLATE clause to it."));
        for (const ColumnDef *earlier : pg::each<ColumnDef>(columns))
            if (strcmp(earlier->colname, entry->resname) == 0)
                ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
                        errmsg("the query has two columns named \"%s\"", entry->resname),
                        errhint("Give each a name of its own with AS."));
        columns = lappend(columns, pg::column_definition(entry->resname, type));
    }
    return columns;
}

bool has_query_columns(Oid table, const Query *query) {
    if (!engine::has_columns(table, pg::types_of(pg::outputs_of(query)).span()))
        return false;
    // A column that is dropped and added again comes last, where it would take another one's values.
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    std::span<ColumnDef *> wanted = pg::each<ColumnDef>(column_definitions(query));
    for (int i = 0; i < present.size() && present.back()->attnum > present.size(); i++)
        for (const ColumnDef *other : wanted)
            if (other != wanted[i] && namestrcmp(&present[i]->attname, other->colname) == 0)
                return false;
    return true;
}

void fit_columns(const Definition &definition, const Query *query, Naming naming) {
    std::span<ColumnDef *> wanted = pg::each<ColumnDef>(column_definitions(query));
    pg::Vector<Form_pg_attribute> present = pg::live_columns(definition.table);
    if (naming == Naming::AsInTable && wanted.size() == present.span().size())
        for (int i = 0; i < present.size(); i++)
            wanted[i]->colname = NameStr(present[i]->attname);
    bool has_changed = false;
    run_as_table(definition, [&] { has_changed = change_columns(definition.table, wanted); });
    if (!has_changed)
        return;
    State state = get_state(definition.table);
    state.data_snapshot.reset();
    store_state(state);
}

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
