// Running a query as the subscriber, and the rows that it gives.
#pragma once

#include "core/changes/keyed_diff.hpp"
#include "live/subscribers/scope.hpp"

namespace trickle::live {

/// What executor hooks see as the text of the query itself.
extern const char *const requery_text;

struct Row {
    /// JSON objects.
    std::string_view key;
    std::string_view data;
    /// Only for a graph query: the values that it is ordered by.
    std::string_view rank;
};
using Rows = pg::Vector<Row>;

/// Within run_in_scope(), under the active snapshot. Raises if the rows are larger than the role's quota.
Rows fetch_rows(const Definition &definition, const Scope &scope, const Query *query);

/// Raises if two rows have one key, or they are larger than the role's quota.
void check_rows(const Definition &definition, const Scope &scope, const Rows &rows);

int64 size_of(const Rows &rows);
std::span<const core::KeyedRow> keyed(const Rows &rows);
/// By the query's sort clauses.
pg::Vector<NullableDatum> rank_values(const Row &row);

} // namespace trickle::live
