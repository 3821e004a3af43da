// The stream tables that a table is built on: finding them, and locking them in the one order.
#pragma once

#include "table/refresh/compiled.hpp"

namespace trickle::table {

/// Takes the refresh lock of this table alone. It compiles lazily, as does locked_closure_of().
Compiled &lock_and_compile(Oid table);

/// The tables and the stream tables that they subscribe to, directly or not, in order of OID. It locks nothing.
pg::Vector<Oid> subscribed_closure(std::span<const Oid> roots);

/// Takes the refresh locks of the table and of all that it is built on.
void lock_with_upstream(Oid table);

/// The tables and all that they are built on, upstream ones first.
pg::Vector<Compiled *> closure_of(std::span<const Oid> roots);
/// The same, with their refresh locks.
pg::Vector<Compiled *> locked_closure_of(std::span<const Oid> roots);

/// Raises if the table is built on itself.
void refuse_cycle(Oid table);

} // namespace trickle::table
