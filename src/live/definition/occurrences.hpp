// The places where a query reads a table, and which rows can matter at each.
#pragma once

#include "live/subscribers/scope.hpp"

namespace trickle::live {

/// The rows of a table, as far as one place can tell them apart.
struct Pattern {
    Oid table;
    bool with_children;
    Bitmapset *columns;
    /// Those of the columns that must have one value for a row to matter.
    Bitmapset *pinned = nullptr;
    /// It is in a policy, so a change to it can take away the right to rows.
    bool is_guard = false;
    /// It is read by a subquery or a function, whose result can decide which rows matter elsewhere.
    bool may_choose_routes = false;

    uint64 digest() const;
};

/// The hash of a pinned value. It is the same for any two that the type's own equality finds equal.
uint32 hash_pinned(FmgrInfo *function, Datum value);

struct Occurrence {
    Pattern pattern;
    /// The pattern's digest, continued with the hash of each pinned value, in order of column.
    uint64 route;

    Query *owner;
    int index;
    /// A row that comes here only adds to what the top of the query has to group, sort and cut.
    bool is_traceable;
    /// The other arms of each UNION that it is in.
    List *rivals;
};

/// Within run_in_scope(). It leaves out what cannot be captured for its system columns.
///
/// With `is_computed`, it also goes by the values that subqueries, functions and lists give under the active snapshot,
/// and says whether it has. A place then has an occurrence for each value.
pg::Vector<Occurrence> occurrences_in(Query *bound, const Scope &scope, bool *is_computed = nullptr);

} // namespace trickle::live
