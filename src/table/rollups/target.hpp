// Reading and writing a stream table that has frozen rows or partitions.
#pragma once

#include "table/refresh/compiled.hpp"

namespace trickle::table {

/// Null if the table has neither. It adds the files of the partitions that it makes to `compiled.own_file`.
const engine::Target *make_target(Compiled &compiled);

/// The table's rows that meet the conditions, whose Vars count its columns from 1.
Query *rows_where(Oid table, List *conditions);
/// Passes `sink` a rollup's rows whose keys are in the range.
void scan_range(const Compiled &compiled, const plan::Range &range, engine::RowSink sink);
/// Of any table: whether it has no row that meets the condition.
bool is_empty(Oid table, Node *condition = nullptr);

/// Gives a rollup an index for scan_range(), if it lacks one and its key rises with a column.
void index_for_ranges(const Compiled &compiled);

} // namespace trickle::table
