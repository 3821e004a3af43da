#include "table/columns.hpp"

#include "engine/arrangement.hpp"
#include "pg/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/process.hpp"
#include "pg/snapshots.hpp"
#include "table/state.hpp"

namespace trickle::table {

namespace {

pg::ColumnType type_of(const ColumnDef *column) {
    return {column->typeName->typeOid, column->typeName->typemod, column->collOid};
}

void delete_rows(Oid table) {
    pg::push_statement_snapshot();
    engine::Writer writer(table);
    writer.clear();
    writer.finish();
    PopActiveSnapshot();
}

/// The rows are stale, but as long as they stay, so does what refers to them.
void change_type(Oid table, const ColumnDef *column) {
    pg::ColumnType type = type_of(column);
    auto alter = [&](const char *value) {
        pg::run_sql("ALTER TABLE %s ALTER %s TYPE %s USING %s::%s", pg::qualified_name(table),
                    quote_identifier(column->colname), pg::declared_type(type), value,
                    pg::declared_type({type.type, type.typmod}));
    };
    ErrorData *error = pg::attempt([&] { alter(quote_identifier(column->colname)); });
    if (error && pg::is_busy(error))
        ReThrowError(error);
    if (error) {
        delete_rows(table);
        alter("NULL");
    }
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
    for (const ColumnDef *column : std::span(missing, wanted.end())) {
        // A domain may forbid the nulls that a new column starts with.
        if (get_typtype(column->typeName->typeOid) == TYPTYPE_DOMAIN)
            delete_rows(table);
        pg::run_sql("ALTER TABLE %s ADD %s %s", pg::qualified_name(table), quote_identifier(column->colname),
                    pg::declared_type(type_of(column)));
    }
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
    state.moment.reset();
    store_state(state);
}

} // namespace trickle::table
