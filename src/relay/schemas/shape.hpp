// A stream's tables as they were at some time: all that is needed to tell their changes by name.
#pragma once

#include "relay/streams/tables.hpp"
#include "pg/catalog/columns.hpp"

namespace trickle::relay {

struct Column {
    AttrNumber number;
    Oid type;
    const char *name;
    const char *type_name;
    bool is_published;
    /// The change that made this shape has given it other values in rows that exist.
    bool has_other_values = false;
    /// They are the same integers in a wider type.
    bool is_only_widened = false;

    /// One for the types whose values are the same to a reader.
    Oid plain_type() const { return type == VARCHAROID ? TEXTOID : type; }
};

/// A table that stores rows.
struct Leaf {
    Oid table;
    /// Its number for each of the root's columns.
    pg::Vector<AttrNumber> columns;
    /// It left with the change that made this shape.
    bool is_gone = false;
};

struct Table {
    Oid root;
    /// Qualified and quoted.
    const char *name;
    pg::Vector<Column> columns = {};
    /// Column numbers. Empty if it has no key.
    pg::Vector<AttrNumber> key = {};
    pg::Vector<Leaf> leaves = {};
    bool is_gone = false;
    /// With the change that made this shape, rows came, went or changed that the stream does not tell of.
    bool has_other_rows = false;
    /// They are the same rows, and differ only in the columns that say so.
    bool has_only_other_values = false;

    const Column *find_column(int number) const;
    const Column *find_column(std::string_view name) const;
    const Leaf *find_leaf(Oid table) const;
};

struct Shape {
    pg::Vector<Table> tables = {};

    /// These two do not find what is gone.
    const Table *find(Oid root) const;
    const Table *table_of(Oid leaf) const;
    /// Of the table that is gone and the one that has taken its name, the other. Null if there is none.
    const Table *namesake_of(const Table &table) const;
    /// Sorted.
    pg::Vector<Oid> leaves(bool with_gone = false) const;
};

/// From the catalogs as the snapshot shows them. It takes no lock on the tables, so DDL on one holds up nothing.
Shape read_shape(std::span<const Root> roots, Snapshot snapshot);

Datum shape_datum(const Shape &shape);
Shape shape_from(Datum stored);

/// Without what is gone, and without what says how rows have changed.
Shape present_part(const Shape &shape);
/// Whether that part of them is the same.
bool is_same_shape(const Shape &a, const Shape &b);

/// A row of the table `shape`.
struct SchemaVersion {
    int64 position;
    int64 round_end;
    Shape shape;
    pg::Vector<core::Xid> causes = {};
    Oid stream = InvalidOid;
};

/// The one that applies at the position.
SchemaVersion schema_version_at(Oid stream, int64 position);
/// The next to begin after the position.
std::optional<SchemaVersion> schema_version_after(Oid stream, int64 position);
void store_schema_version(Oid stream, SchemaVersion version);
void remove_schema_versions_before(Oid stream, int64 position);

} // namespace trickle::relay

template <>
struct trickle::pg::Stored<trickle::relay::Shape>
    : StoredBy<relay::Shape, BYTEAOID, relay::shape_from, relay::shape_datum> {};
