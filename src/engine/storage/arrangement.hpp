// The private tables in which all stages but the last keep their rows.
#pragma once

#include "engine/storage/locator.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// Whether it looks its rows up even as it first fills its table.
inline bool reads_itself(const plan::Stage &stage) {
    return stage.kind == plan::Stage::Kind::Fixpoint || stage.kind == plan::Stage::Kind::Tree;
}

/// The stage's columns, then for a fold, a tree or a fixpoint a hash and its state.
pg::Vector<pg::ColumnType> arrangement_columns(const plan::Stage &stage);

/// It has only the indexes that its first fill needs. It is dropped with `parent`, and has the same owner.
Oid create_arrangement(const plan::Stage &stage, Oid parent);

/// Adds the index that finds its rows, and those by which later stages join to it.
void index_arrangement(const plan::Circuit &circuit, const plan::Stage &stage, Oid table);
/// Only the latter, and only those that it lacks.
void index_for_joins(const plan::Circuit &circuit, const plan::Stage &stage, Oid table);

/// Empty if the table is gone, or no longer fits the stage.
std::optional<Locator> locate_arrangement(const plan::Stage &stage, Oid table);

/// Whether the table's columns have just these types. Lengths and precisions do not count.
bool has_columns(Oid table, std::span<const pg::ColumnType> types);

} // namespace trickle::engine
