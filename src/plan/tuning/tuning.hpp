// Rewrites of a finished circuit that pay only for some data. They change its stages, but not its rows, key or sources.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// What the rewrites are chosen by.
struct Workload {
    /// The server's estimate for a block of tables and functions: of its rows, or of the distinct ones.
    double (*estimate)(const Circuit &circuit, const Block &block, bool is_distinct);

    struct Change {
        Oid table;
        int64 rows;
    };
    /// Those of one refresh. There are none at a fill.
    pg::Vector<Change> changes = {};
};

/// What was chosen. It is stored with a table, so that the same circuit is planned each time.
struct Tuning {
    /// The places at which a rewrite could apply are numbered as they are met. At these it does.
    Bitmapset *choices = nullptr;
    /// The tables whose changes have been found to cost far more than their number.
    pg::Vector<Oid> costly_tables = {};
};

/// For tests: if not zero, the choices are random ones (trickle.tuning_seed).
extern int tuning_seed;

/// Whether its sources have so many rows that one plan can be much better than another.
bool is_large(const Circuit &circuit);
/// False if it is sure that nothing would be chosen.
bool may_be_tuned(const Circuit &circuit);

/// With a workload it makes the choices, of which `tuning` has none yet. Without, it does as that says.
void tune(Circuit &circuit, Tuning &tuning, const Workload *workload);

} // namespace trickle::plan
