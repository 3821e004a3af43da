// Comparing a stream table with the server's own answer to its query.
#pragma once

#include "engine/run.hpp"

namespace trickle::engine {

struct Difference {
    /// The rows that the table lacks, and has too many.
    RowCounts rows;
    /// The table is another of the answers that the server could give: it differs only in columns that depend on scan
    /// order, and each stage holds what its input gives.
    bool is_of_scan_order;
};

/// The program must be up to date. Its storage may be only the table.
Difference verify(Program &program);

} // namespace trickle::engine
