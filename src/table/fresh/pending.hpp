// What a stream table lacks in the active snapshot. The circuit runs over the changes, and writes nothing.
#pragma once

#include "engine/delta.hpp"
#include "plan/division/cut.hpp"
#include "table/fresh/reads.hpp"

namespace trickle::table {

struct Pending {
    ReadPath path = ReadPath::Stored;
    /// How many captured changes it has found. It stops counting at what is too many.
    int64 changes = 0;
    /// Why the query has to be evaluated. It quotes no data.
    const char *reason = nullptr;
    /// What is to be laid over the rows that are stored, or evaluated. Null if nothing. The caller releases it.
    engine::Delta *change = nullptr;
    /// Only for a rollup: the rows below this are frozen. Empty if that is not known.
    std::optional<plan::Cut> boundary = {};
};

/// Whether this backend can tell at no cost that nothing is pending.
bool is_known_to_be_current(Oid table);

/// The result is right only for the rows that meet the conditions. Each compares one of the table's columns, counted
/// from 1, with constants, and cannot fail. It keeps no lock, and waits for none.
Pending find_pending(Oid table, List *conditions);

} // namespace trickle::table
