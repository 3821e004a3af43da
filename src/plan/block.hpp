// Building and taking apart blocks.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A block that returns a stage's rows as they are.
Block scan_of(const Stage *stage);

/// Copies a range table entry of functions or VALUES, passing its expressions through `convert`.
template <class Convert>
RangeTblEntry *convert_function(const RangeTblEntry *original, Convert convert) {
    auto *entry = pg::make<RangeTblEntry>(*original);
    entry->functions = reinterpret_cast<List *>(convert(pg::node(entry->functions)));
    entry->values_lists = reinterpret_cast<List *>(convert(pg::node(entry->values_lists)));
    entry->tablefunc = reinterpret_cast<TableFunc *>(convert(pg::node(entry->tablefunc)));
    entry->lateral = true;
    return entry;
}

/// Appends a condition to a list, one entry for each of the terms that it ANDs.
List *add_conditions(List *conditions, Node *condition);

/// Whether any block refers to a column of an enclosing query.
bool is_correlated(const Linear &linear);

/// Whether a table could have columns of these types.
bool can_store(std::span<const pg::ColumnType> columns);

/// A condition that equates two columns.
struct Equality {
    const OpExpr *comparison;
    const Var *left;
    const Var *right;
};
/// Each one appears both ways round.
pg::Vector<Equality> equalities(const Block &block);

/// The sets of columns by which the block's other inputs look up rows of this one, which is counted from 0.
pg::Vector<Bitmapset *> lookup_columns(const Block &block, int input);

} // namespace trickle::plan
