// Other columns or another key lock a table against its readers, and the writers of an IMMEDIATE table wait for any
// refresh of it. So its new rows, indexes and state are built in a second stream table, which no other transaction
// ever sees. The table is locked only to take those over.
#pragma once

#include "pg/session/courtesy.hpp"
#include "table/definition/columns.hpp"
#include "table/definition/lifecycle.hpp"

namespace trickle::table {

/// False if anything has to see or check each row that changes, as a trigger or a publication does.
bool can_be_replaced(Oid table);

class Replacement {
  public:
    /// Builds it. The caller has a lock on the table that keeps DDL out.
    Replacement(const Definition &definition, const Query *query, Naming naming);

    /// Catches up, and runs `work` with the table locked against all and emptied. That is to give the table its new
    /// definition, and call take_over().
    template <class Work>
    void when_free(Work work) const {
        pg::when_free(
            locks().span(), [&] { catch_up(built_); },
            [&] {
                clear_table();
                work();
            });
    }
    void take_over(const char *reason) const;

  private:
    pg::Vector<pg::RelationLock> locks() const;
    void clear_table() const;
    bool suits(const Compiled &compiled) const;

    Oid table_;
    Oid built_ = InvalidOid;
    bool is_maintained_;
    TimestampTz started_at_ = GetCurrentTimestamp();
};

} // namespace trickle::table
