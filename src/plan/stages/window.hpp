// Stages that keep rows in order, each with the values of its window functions.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A window function whose expressions are of the outputs of some rows.
struct WindowCall {
    /// Its lists of SortGroupClauses refer to those outputs, from 1.
    WindowClause *clause;
    WindowFunc *function;
};

/// Whether a window stage can keep the function's value. `types` are those of the rows.
bool is_framed_or_running(const WindowCall &call, const pg::Vector<pg::ColumnType> &types);
/// Whether an index can hold rows in the order of the clauses, which refer to outputs.
bool can_index(const pg::Vector<pg::ColumnType> &types, List *order);

/// What settles the order of rows that a window's ORDER BY finds equal.
struct Tiebreak {
    /// The outputs of a key, counted from 0. Without one, a hash of the first `width` outputs has to do.
    std::optional<pg::Vector<int>> key;
    int width;

    static Tiebreak of(const Linear &rows);
    Node *hash(const pg::Vector<pg::ColumnType> &types) const;
};

/// Fills in a window stage for calls that share their PARTITION BY and ORDER BY. Returns its rows: the outputs of
/// `rows`, then the value of each call.
Block make_window_stage(Stage *stage, const Linear &rows, const pg::Vector<WindowCall> &calls,
                        const Tiebreak &tiebreak);

} // namespace trickle::plan
