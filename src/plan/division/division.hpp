// Dividing a query by a key of its rows: confining it to a range of keys, as near to its tables as that can be done.
//
// A table is *divided* if each of its rows has a key too, and bears only on the result's rows with that key. Then a
// change to it concerns one key, and its rows outside the range are not read. The others, such as the dimensions of a
// join, can bear on any row.
#pragma once

#include "plan/division/cut.hpp"

namespace trickle::plan {

struct Division {
    /// Gives just the rows in the range.
    Query *query = nullptr;
    /// Why some of its rows are made from rows of other keys. With one, the rest means nothing.
    const char *obstacle = nullptr;
    /// If all keys are results of one call of date_trunc() or date_bin(): that call, of a row of one column.
    Node *floor = nullptr;

    struct Use {
        const RangeTblEntry *entry;
        /// Of the table's columns.
        Node *key;
    };
    pg::Vector<Use> uses = {};

    /// The key of the table's rows if it is divided, in the same way wherever the query reads it. Else null.
    Node *key_of(Oid table) const;
};

/// `key` is an expression of the query's outputs, whose views are expanded.
Division divide(const Query *query, Node *key, const Range &range);

/// The same rows, but the key is evaluated only for those of the whole query. It may fail on others.
Query *filter_whole(const Query *query, Node *key, const Range &range);

} // namespace trickle::plan
