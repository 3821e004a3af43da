// Stages as query trees for the server's planner. Each query returns a weight, then the row.
#pragma once

#include "engine/delta_scan.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// What the inputs of a circuit's blocks are in one refresh.
struct Bindings {
    const plan::Circuit *circuit;
    /// One for each source, then one for each stage. More may follow.
    pg::Vector<DeltaInput> inputs;

    int index_of_table(Oid table) const;
    int index_of(const plan::Stage &stage) const { return circuit->sources.size() + stage.number; }
    /// Negative for a function.
    int index_of(const plan::Input &input) const;
    bool has_changes(const plan::Input &input) const;
};

/// The rows that `linear` has now.
Query *current_rows(const plan::Linear &linear, const Bindings &bindings);

/// How `linear` has changed with its inputs. At least one of them must have.
Query *changed_rows(const plan::Linear &linear, const Bindings &bindings);

/// The current input of a fold, for the groups whose keys are in the delta at `keys_index`.
/// In all of those, just the keys in `null_keys` are null.
Query *rows_of_groups(const plan::Stage &fold, const Bindings &bindings, int keys_index, const Bitmapset *null_keys);

/// Groups rows of a fold's input. It returns no weight: the keys, then the state of each accumulator.
Query *grouped(const plan::Stage &fold, Query *rows);

} // namespace trickle::engine
