// Tracing a change of a subquery's own rows to the stored answers that it can alter: those that are short of rows, and
// those whose last row it is not past.
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// Passes `sink` their outer rows, some more than once.
void find_doubted_answers(const plan::Stage &stage, Relation table, Evaluator &evaluator, RowSink sink);

/// For a search by distance.
void create_distance_indexes(const plan::Stage &stage, Oid table);

} // namespace trickle::engine
