// The plan node that reads a stream table fresh.
#pragma once

#include "pg/trees/nodes.hpp"

extern "C" {
#include "nodes/extensible.h"
}

namespace trickle::table {

inline constexpr const char *fresh_scan_name = "TrickleFresh";

/// The node scans the stream table, and has all its conditions. Its child, if it has one, scans the stored rows with
/// the same conditions and outputs. Its private list has a list for each column that it is sorted by: the output, the
/// operator, the collation, and whether nulls come first.
extern const CustomScanMethods fresh_scan_methods;

void install_fresh_paths();

} // namespace trickle::table
