#include "table/definition/columns.hpp"

#include "engine/storage/arrangement.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/trees/queries.hpp"
#include "pg/session/snapshots.hpp"
#include "table/refresh/state.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/safeguards.hpp"
#include "table/rollups/rollup.hpp"

extern "C" {
#include "catalog/pg_constraint.h"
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
    Oid own_type = get_atttype(table, get_attnum(table, column->colname));
    pg::push_statement_snapshot();
    for (Oid holder : holders_of_rows(table)) {
        AttrNumber number = get_attnum(holder, column->colname);
        engine::Writer writer(holder);
        writer.remove_if([&](TupleTableSlot *row) {
            bool is_null;
            return !is_value_of(type_of(column), slot_getattr(row, number, &is_null), own_type);
        });
        writer.finish();
    }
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

/// How many of the table's columns stay in their places.
int kept_count(const pg::Vector<Form_pg_attribute> &present, std::span<ColumnDef *> wanted) {
    auto is_kept = [](Form_pg_attribute column, const ColumnDef *other) {
        return namestrcmp(&column->attname, other->colname) == 0 && !column->attgenerated;
    };
    return static_cast<int>(std::ranges::mismatch(present, wanted, is_kept).in1 - present.begin());
}

std::span<ColumnDef *> wanted_columns(Oid table, const Query *query, Naming naming) {
    std::span<ColumnDef *> wanted = pg::each<ColumnDef>(column_definitions(query));
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    if (naming == Naming::AsInTable && wanted.size() == present.span().size())
        for (int i = 0; i < present.size(); i++)
            wanted[i]->colname = NameStr(present[i]->attname);
    return wanted;
}

void require_same_partition_column(Oid table, std::span<ColumnDef *> wanted) {
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    if (int index = partition_column(table);
        kept_count(present, wanted) <= index || pg::ColumnType::of(present[index]) != type_of(wanted[index]))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot move, drop or retype column \"%s\", by which stream table \"%s\" is partitioned",
                       NameStr(present[index]->attname), get_rel_name(table)),
                errhint("Keep it and the columns before it as they are, and add new ones after it."));
}

/// Fills the column from the one that it replaces, which is dropped. It stays null if that cannot be converted.
void take_values(Oid table, const ColumnDef *column, const char *from) {
    pg::ColumnType type = type_of(column);
    for (const char *via : {"", "::pg_catalog.text"})
        if (!pg::attempt_on_data([&] {
                pg::run_sql("ALTER TABLE %s ALTER %s TYPE %s USING %s%s::%s", pg::qualified_name(table),
                            quote_identifier(column->colname), pg::declared_type(type), from, via,
                            pg::declared_type({type.type, type.typmod}));
            }))
            break;
    pg::run_sql("ALTER TABLE %s DROP %s", pg::qualified_name(table), from);
}

/// Returns whether it changed any.
bool change_columns(Oid table, std::span<ColumnDef *> wanted, Checks &checks) {
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    int kept = kept_count(present, wanted);
    std::span<Form_pg_attribute> stale = present.span().subspan(kept);
    std::span<ColumnDef *> missing = wanted.subspan(kept);
    bool has_changed = !stale.empty() || !missing.empty();
    // A column can only be added at the end, so one that moves is dropped and added again.
    Bitmapset *moved = nullptr;
    for (Form_pg_attribute column : stale)
        if (std::ranges::count(missing, std::string_view(NameStr(column->attname)), &ColumnDef::colname) > 0)
            moved = bms_add_member(moved, column->attnum);
        else
            ereport(
                NOTICE,
                errmsg("dropping column \"%s\" of stream table \"%s\"", NameStr(column->attname), get_rel_name(table)),
                errdetail("Its indexes, constraints and grants go with it."));
    Belongings belongings = set_belongings_aside(table, moved);
    // Frozen rows need the old values, so such a column waits under another name.
    const Bitmapset *waiting = find_rollup(table) ? moved : nullptr;
    auto waiting_name = [](Form_pg_attribute column) { return psprintf("trickle_moved_%d", column->attnum); };
    for (Form_pg_attribute column : stale)
        if (const char *name = quote_identifier(NameStr(column->attname)); bms_is_member(column->attnum, waiting))
            pg::run_sql("ALTER TABLE %s RENAME %s TO %s", pg::qualified_name(table), name, waiting_name(column));
        else
            pg::run_sql("ALTER TABLE %s DROP %s", pg::qualified_name(table), name);
    for (int i = 0; i < kept; i++)
        if (pg::ColumnType::of(present[i]) != type_of(wanted[i])) {
            change_type(table, wanted[i]);
            has_changed = true;
        }
    for (const ColumnDef *column : missing)
        give_type_with_nulls(table, column, [&](pg::ColumnType type) {
            pg::run_sql("ALTER TABLE %s ADD %s %s", pg::qualified_name(table), quote_identifier(column->colname),
                        pg::declared_type(type));
        });
    for (Form_pg_attribute column : stale)
        if (bms_is_member(column->attnum, waiting))
            take_values(table,
                        *std::ranges::find(missing, std::string_view(NameStr(column->attname)), &ColumnDef::colname),
                        waiting_name(column));
    take_belongings_back(table, belongings);
    checks = belongings.checks;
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

bool has_same_columns(Oid table, const Query *query, Naming naming) {
    std::span<ColumnDef *> wanted = wanted_columns(table, query, naming);
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    return kept_count(present, wanted) == present.size() &&
           std::ranges::equal(
               present, wanted, {}, [](Form_pg_attribute column) { return pg::ColumnType::of(column); }, type_of);
}

pg::Vector<ColumnDef *> fitted_columns(Oid table, const Query *query, Naming naming) {
    std::span<ColumnDef *> wanted = wanted_columns(table, query, naming);
    pg::Vector<Form_pg_attribute> present = pg::live_columns(table);
    pg::Vector<ColumnDef *> columns;
    for (int i = 0; i < pg::class_of(table, nullptr)->relnatts; i++)
        columns.push_back(nullptr);
    int kept = kept_count(present, wanted);
    for (int i = 0; i < kept; i++)
        columns[present[i]->attnum - 1] = wanted[i];
    columns.append(wanted.subspan(kept));
    return columns;
}

Checks fit_columns(const Definition &definition, const Query *query, Naming naming, bool is_confirmed) {
    std::span<ColumnDef *> wanted = wanted_columns(definition.table, query, naming);
    if (definition.partition_width)
        require_same_partition_column(definition.table, wanted);
    require_values_kept(definition, wanted, is_confirmed);
    Checks checks;
    bool has_changed = false;
    run_as_table(definition, [&] { has_changed = change_columns(definition.table, wanted, checks); });
    if (has_changed) {
        State state = get_state(definition.table);
        state.data_snapshot.reset();
        store_state(state);
    }
    return checks;
}

} // namespace trickle::table
