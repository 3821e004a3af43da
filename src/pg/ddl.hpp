// Creating and dropping the relations and triggers that the extension manages.
#pragma once

#include "pg/nodes.hpp"

namespace trickle::pg {

/// Runs a statement that returns no rows. Quote every name in it.
void run_sql(const char *format, ...) pg_attribute_printf(1, 2);

ColumnDef *column_definition(const char *name, ColumnType type);
DefElem *storage_option(const char *name, const char *value);

/// Creates a table or a view with the current role's privileges.
Oid create_relation(RangeVar *name, List *columns, char kind, Oid owner, List *options);
/// Creates one in the store schema, named after `parent`, and dropped with it.
Oid create_private_relation(const char *prefix, Oid parent, DependencyType dependency, List *columns, char kind,
                            Oid owner, List *options);
/// Drops an object that the extension made, if it still exists.
void drop_object(Oid catalog, Oid object);

Oid find_function(const char *schema, const char *name, std::initializer_list<Oid> argument_types);

/// Adds an internal trigger, calling a function in the store schema, that fires in every replication role.
void create_trigger(Oid table, const char *function, int16 timing, int16 events, bool for_each_row);
/// The table's internal triggers that call this function in the store schema.
Vector<Trigger> find_triggers(Relation table, const char *function);

/// Unlike RelationGetIndexPredicate(), this calls none of the owner's functions.
inline bool is_partial(Relation index) {
    return !heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, nullptr);
}

/// The relation's columns, without the dropped ones.
Vector<Form_pg_attribute> live_columns(Relation relation);

} // namespace trickle::pg
