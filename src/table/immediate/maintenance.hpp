// Refreshing IMMEDIATE tables inside the transactions that change what they read.
#pragma once

namespace trickle::table {

/// Call it after the feed has installed its transaction callbacks, so that ours run before them.
void install_maintenance();

/// Brings the IMMEDIATE tables up to date with this transaction's writes, unless a statement is still making some.
void maintain_immediate_tables();

} // namespace trickle::table
