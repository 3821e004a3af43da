// Rows of the extension's own tables, read and written as the server does its catalogs: with no planning,
// no privilege check, and always as of now, whatever the transaction's isolation level.
#pragma once

#include "pg/catalog/columns.hpp"
#include "pg/ddl/version.hpp"

namespace trickle::pg {

/// The schema of everything that users do not see. They have no USAGE on it.
inline constexpr const char *store_schema = "trickle_store";

Oid store_schema_oid();
/// Raises if the schema has no such table, index or sequence.
Oid own_relation(const char *name, Oid schema = store_schema_oid());

/// A value in a key: a number, a datum or a string.
struct KeyPart {
    KeyPart(std::integral auto number) : value(static_cast<Datum>(number)) {}
    KeyPart(const char *string) : value(CStringGetTextDatum(string)) {}

    Datum value;
};

/// The first columns of a table's primary key, or of the index that by() has named.
using Key = std::initializer_list<KeyPart>;

/// What does not depend on the type of a table's rows.
class CatalogTable {
  public:
    Oid oid() const { return relation(name_); }
    int64 count(Key key, Snapshot snapshot = nullptr) const;
    bool has(Key key) const;
    void remove(Key key) const;
    /// In place of a lock of ours. False if the row has changed since it was read, or someone else has locked it.
    bool try_lock(ItemPointerData place, LockWaitPolicy waiting = LockWaitSkip) const;

    /// One that is declared in another file.
    static const CatalogTable &named(const char *name);
    /// Raises if a declaration does not match its table. Returns the tables.
    static Vector<Oid> check_all();

  protected:
    enum class Match { All, One, AtLeast, AtMost };
    using Visit = void (*)(void *argument, Columns &row);

    /// `list` binds the columns of a row that is only for show.
    CatalogTable(const char *name, Oid (*schema)(), void (*list)(const CatalogTable &, Columns &)) noexcept
        : name_(name), schema_(schema), list_(list), next_(std::exchange(first_, this)) {}

    void read(Key key, Snapshot snapshot, Match match, Visit visit, void *argument) const;
    void write(bool replaces, Visit fill, void *argument) const;

    const char *index_ = nullptr;

  private:
    Oid relation(const char *name) const;
    Relation open_index(const char *name) const;
    template <class Each>
    void scan(const char *index, std::span<const KeyPart> key, Snapshot snapshot, Match match, Each each) const;

    static inline const CatalogTable *first_ = nullptr;
    const char *name_;
    Oid (*schema_)();
    void (*list_)(const CatalogTable &, Columns &);
    const CatalogTable *next_;
};

/// Declare each table once, as a constant, with a function that calls `column(name, row.member)` for all its columns.
/// Whoever writes holds a lock that keeps others from changing the same rows.
template <class Row, Oid (*schema)() = store_schema_oid>
class Catalog : public CatalogTable {
  public:
    Catalog(const char *name, void (*bind)(Row &, Columns &)) noexcept
        : CatalogTable(name, schema, list), bind_(bind) {}

    Catalog by(const char *index) const noexcept {
        Catalog same = *this;
        same.index_ = index;
        return same;
    }

    Vector<Row> select(Key key, Snapshot snapshot = nullptr) const {
        Vector<Row> rows;
        each(key, snapshot, Match::All, [&](Columns &columns) { bind_(rows.push_back({}), columns); });
        return rows;
    }
    std::optional<Row> find(Key key, Snapshot snapshot = nullptr) const { return one(key, snapshot, Match::One); }
    /// The nearest row that has the key, but for a last column that may be greater.
    std::optional<Row> at_least(Key key) const { return one(key, nullptr, Match::AtLeast); }
    std::optional<Row> at_most(Key key) const { return one(key, nullptr, Match::AtMost); }

    void insert(const Row &row) const { store(row, false); }
    /// Inserts the row, or replaces the one with its primary key.
    void put(const Row &row) const { store(row, true); }

  private:
    template <class Work>
    static void call(void *work, Columns &columns) {
        (*static_cast<Work *>(work))(columns);
    }
    template <class Work>
    void each(Key key, Snapshot snapshot, Match match, Work work) const {
        read(key, snapshot, match, call<Work>, &work);
    }
    std::optional<Row> one(Key key, Snapshot snapshot, Match match) const {
        std::optional<Row> row;
        each(key, snapshot, match, [&](Columns &columns) { bind_(row.emplace(Row{}), columns); });
        return row;
    }
    void store(Row row, bool replaces) const {
        auto fill = [&](Columns &columns) { bind_(row, columns); };
        write(replaces, call<decltype(fill)>, &fill);
    }
    static void list(const CatalogTable &table, Columns &columns) {
        Row row{};
        static_cast<const Catalog &>(table).bind_(row, columns);
    }

    void (*bind_)(Row &, Columns &);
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
/// For one who has no lock on the table, and whose caches may yet have to hear of a commit that snapshots show.
std::optional<FormData_pg_attribute> latest_attribute(Oid table, AttrNumber number);

} // namespace trickle::pg
