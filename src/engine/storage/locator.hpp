// How the stored rows of a stage are found.
#pragma once

#include "engine/storage/writer.hpp"

namespace trickle::engine {

/// A B-tree on some of a table's columns, or on trickle.row_hash() of them. With no columns there is no index.
struct Locator {
    Oid table = InvalidOid;
    Oid index = InvalidOid;
    /// Counted from 0, without dropped columns.
    pg::Vector<int> columns = {};
    bool is_hashed = false;
};

/// All of a row's columns, or as many as a function can be given.
pg::Vector<int> whole_row(int column_count);

/// A valid index of the table on just these columns, else on their hash.
std::optional<Locator> find_locator(Oid table, const pg::Vector<int> &columns);
/// The unique indexes that a foreign key could refer to, the primary key first.
pg::Vector<Locator> unique_keys(Relation table);
/// The table's indexes on a hash, whatever its columns.
pg::Vector<Oid> hash_indexes(Oid table);
Oid create_hash_index(Oid table, const pg::Vector<int> &columns);
/// The names of these columns of the table, as a list in SQL.
const char *column_list(Oid table, const pg::Vector<int> &columns);

/// Steps through the stored rows that a locator files with a given row.
class Lookup {
  public:
    Lookup(const Locator &locator, Relation table);
    Lookup(const Locator &locator, const Writer &writer) : Lookup(locator, writer.table()) {}

    /// `hash` is that of the locator's columns, if it is hashed.
    void start(Row row, int64 hash = 0);
    /// Null at the end.
    TupleTableSlot *next();
    void end();

  private:
    const Locator &locator_;
    TupleTableSlot *slot_;
    Relation index_ = nullptr;
    pg::Vector<ScanKeyData> keys_;
    IndexScanDesc scan_ = nullptr;
    TableScanDesc whole_scan_ = nullptr;
};

} // namespace trickle::engine
