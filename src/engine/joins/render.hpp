// Stages as query trees for the server's planner. Each query returns a weight, then the row.
#pragma once

#include "engine/joins/bindings.hpp"

namespace trickle::engine {

/// The rows that `linear` has now.
Query *current_rows(const plan::Linear &linear, const Bindings &bindings);

/// For plan::Workload.
double estimate(const plan::Circuit &circuit, const plan::Block &block, bool is_distinct);

/// How `linear` has changed with its inputs. At least one of them must have.
Query *changed_rows(const plan::Linear &linear, const Bindings &bindings);

/// The current input of a fold, for the groups whose keys are in the delta at `keys_index`.
/// In all of those, just the keys in `null_keys` are null.
Query *rows_of_groups(const plan::Stage &fold, const Bindings &bindings, int keys_index, const Bitmapset *null_keys);

/// The first values, with their ties, that a min or max has in the group with these keys. It returns no weight.
Query *first_values(const plan::Stage &fold, const Bindings &bindings, Row keys, const plan::Accumulator &extreme,
                    int count);

/// Groups rows of a fold's input. It returns no weight: the keys, then the state of each accumulator.
Query *grouped(const plan::Stage &fold, Query *rows);

/// The UNION ALL of queries that each are one join, in a form that the server plans in proportion to their number.
Query *union_of_terms(const pg::Vector<Query *> &terms);

} // namespace trickle::engine
