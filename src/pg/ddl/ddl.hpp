// Creating and dropping the relations that the extension manages.
#pragma once

#include "pg/memory.hpp"
#include "pg/trees/nodes.hpp"
#include "pg/values/values.hpp"

namespace trickle::pg {

/// Runs a statement that returns no rows. Quote every name in it.
void run_sql(const char *format, ...) pg_attribute_printf(1, 2);
/// Whether a call of run_sql() is under way.
bool is_running_own_sql();

ColumnDef *column_definition(const char *name, ColumnType type);
/// The type as a column's definition gives it, qualified as in a dump.
const char *declared_type(ColumnType type);
DefElem *storage_option(const char *name, const char *value);

/// Creates it with the current role's privileges.
Oid create_table(RangeVar *name, List *columns, Oid owner, List *options);
/// Creates a table in the store schema, named after `parent`. It belongs to the extension, which keeps it out of
/// dumps, but also means that no dependency can take it along with its parent. Row security hides its rows.
Oid create_private_table(const char *prefix, Oid parent, List *columns, Oid owner, List *options,
                         bool is_logged = true);
/// The same for a view, in the schema that users see and owned by its parent's owner.
Oid create_private_view(const char *prefix, Oid parent, const char *query);
/// Gives a column a domain over the type that it has, and checks none of its values.
void relabel_column(Oid table, AttrNumber column, ColumnType domain);
/// Changes one column of the object's row in a catalog, which `cache` finds by its OID.
void set_catalog_column(Oid catalog, int cache, Oid object, int column, NullableValue value);
/// For a materialized view that has lost its rule.
void make_plain_table(Oid view);
/// Drops a table, a view or an index that the extension made, if it still exists.
void drop_relation(Oid relation);

/// Grants, also those of ALTER DEFAULT PRIVILEGES, would show a private table's statistics and put its name in dumps.
void forget_grants(Oid relation);
bool has_grants(Oid relation);

void depend_on_extension(Oid table, DependencyType kind);
/// Unlike ALTER TABLE, this keeps out only the table's writers.
void set_full_replica_identity(Oid table);

Oid find_function(const char *schema, const char *name, std::initializer_list<Oid> argument_types);

/// Unlike RelationGetIndexPredicate(), this calls none of the owner's functions.
inline bool is_partial(Relation index) {
    return !heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, nullptr);
}

/// The relation's columns, without the dropped ones.
Vector<Form_pg_attribute> live_columns(Relation relation);
Vector<Form_pg_attribute> live_columns(Oid table);

// Parents and children, as a snapshot shows them, with no lock on any. A null snapshot is now.

Vector<Oid> parents_of(Oid relation);
/// At any distance.
Vector<Oid> ancestors_of(Oid relation);

/// In order of OID, without a partition that is being detached.
Vector<Oid> children_of(Oid relation, Snapshot snapshot);

} // namespace trickle::pg
