// Rows of the extension's own tables, read and written as the server does its catalogs: with no planning,
// no privilege check, and always as of now, whatever the transaction's isolation level.
#pragma once

#include "pg/values.hpp"
#include "pg/version.hpp"

namespace trickle::pg {

/// The schema of everything that users do not see. They have no USAGE on it.
inline constexpr const char *store_schema = "trickle_store";

Oid store_schema_oid();

/// A copy of a catalog row. Columns count from 0.
class Row {
  public:
    explicit Row(int column_count);
    Row(HeapTuple tuple, TupleDesc columns);

    bool is_null(int column) const { return nulls_[column]; }
    Datum operator[](int column) const { return values_[column]; }
    Oid oid(int column) const { return DatumGetObjectId(values_[column]); }
    int64 int8(int column) const { return DatumGetInt64(values_[column]); }
    /// Null if the column is.
    const char *string(int column) const { return nulls_[column] ? nullptr : TextDatumGetCString(values_[column]); }

    /// The enumerator that the column names; the last one if it names none.
    template <class Enum>
    Enum keyword(int column, std::span<const char *const> names) const {
        return static_cast<Enum>(std::find(names.begin(), names.end() - 1, payload(values_[column])) - names.begin());
    }

    void set(int column, NullableValue value) {
        values_[column] = value.value_or(0);
        nulls_[column] = !value;
    }

  private:
    friend class Catalog;
    Datum *values_;
    bool *nulls_;
    ItemPointerData position_ = {};
};

class Catalog {
  public:
    using Key = std::initializer_list<Datum>;

    /// Keys are prefixes of the table's primary key, or of `index` if one is named.
    constexpr explicit Catalog(const char *table, const char *index = nullptr, Oid (*schema)() = store_schema_oid)
        : table_(table), index_(index), schema_(schema) {}

    Oid oid() const;
    Vector<Row> select(Key key, Snapshot snapshot = nullptr) const;
    std::optional<Row> find(Key key, Snapshot snapshot = nullptr) const;
    /// The nearest row that has the key, but for a last column that may be greater; or, going backward, less.
    std::optional<Row> nearest(Key key, ScanDirection direction = ForwardScanDirection) const;
    int64 count(Key key, Snapshot snapshot = nullptr) const;

    // The caller holds a lock that keeps others from changing the same rows.
    void insert(std::initializer_list<NullableValue> values) const;
    void update(const Row &row) const;
    /// Inserts the row, or replaces the one with this key.
    void put(Key key, std::initializer_list<NullableValue> values) const;
    void remove(Key key) const;
    /// Instead of such a lock. False if the row has changed since it was read, or someone else has locked it.
    bool try_lock(const Row &row, LockWaitPolicy waiting = LockWaitSkip) const;

  private:
    enum class Match { All, One, AtLeast, AtMost };

    Oid relation(const char *name) const;
    template <class Visit>
    void scan(Key key, Snapshot snapshot, Match match, Visit visit) const;
    void write(const Row &row) const;

    const char *table_;
    const char *index_;
    Oid (*schema_)();
};

/// Calls `visit(tuple)` for each row of one of the server's catalogs that has this OID in the index's first column.
template <class Visit>
void each_system_row(Oid catalog, Oid index, AttrNumber column, Oid value, Snapshot snapshot, Visit visit) {
    Relation table = table_open(catalog, AccessShareLock);
    ScanKeyData key;
    ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, value);
    SysScanDesc scan = systable_beginscan(table, index, true, snapshot, 1, &key);
    while (HeapTuple tuple = systable_getnext(scan))
        visit(tuple);
    systable_endscan(scan);
    table_close(table, AccessShareLock);
}

/// The table's row in pg_class as the snapshot shows it.
std::optional<FormData_pg_class> class_of(Oid table, Snapshot snapshot);

} // namespace trickle::pg
