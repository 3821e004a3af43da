// Keeping frozen rows through DDL, on a rollup and on its sources.
#pragma once

#include "table/definition/definition.hpp"

namespace trickle::table {

/// Before these tables and their partitions are emptied, or with `leave` dropped or detached. A rollup that is behind
/// first settles the rows that have frozen.
void before_losing_rows(std::span<const Oid> tables, bool leave);

/// Likewise before the table gets another query, or its query another meaning. It does nothing unless that is a rollup.
void before_redefinition(Oid table);

/// Each raises if the change would lose what is frozen, unless it is confirmed. `wanted` may be null.
void require_still_frozen(const Definition &old, const char *wanted, bool has_new_query, bool is_confirmed);
void require_values_kept(const Definition &definition, std::span<ColumnDef *> columns, bool is_confirmed);

/// For a row that is inserted into a stream table or a partition of one while its triggers are disabled, as by a
/// restore of data alone. A frozen one cannot be computed again, so this stores it.
void keep_if_frozen(Relation holder, TupleTableSlot *row);

} // namespace trickle::table
