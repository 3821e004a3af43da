#pragma once

namespace trickle::table {

/// Registers stream tables with the layers below, when the library is loaded.
void install();

// Its partitions.
void install_ddl_handlers();
void install_harness_hooks();
void install_rollup_safeguards();
void install_swaps();
void install_version_guards();

} // namespace trickle::table
