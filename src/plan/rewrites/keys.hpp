#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A smallest set of the stage's columns that unique constraints and grouping prove to be unique. Only with
/// `is_smallest` does it leave out a column of a GROUP BY that follows from the others.
std::optional<Key> infer_key(const Stage &stage, bool is_smallest = false);

/// Whether constraints prove it of the block's output, which is counted from 0.
bool is_never_null(const Block &block, int output);

/// Vars of input 1 for a table's primary key, or else for another whose columns are never null. NIL if it has none.
List *key_columns(const Input &table);

/// If the conditions of a block with one input leave at most one of its rows: a column that is not null in it.
Node *pinned_key_column(const Block &block);

} // namespace trickle::plan
