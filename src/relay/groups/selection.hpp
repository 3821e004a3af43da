// The tables, columns and rows of a stream that one group wants, and the columns by which it partitions them.
#pragma once

#include "pg/values/json.hpp"
#include "pg/values/options.hpp"
#include "relay/schemas/shape.hpp"

namespace trickle::relay {

inline constexpr const char *selection_options[] = {"tables", "columns", "keys", "ops", "where", "partition_by"};

enum class Op { Insert, Update, Delete, Truncate };
inline constexpr const char *op_names[] = {"INSERT", "UPDATE", "DELETE", "TRUNCATE"};

/// Whether the options select each. Raises if they are not sound.
std::array<bool, std::size(op_names)> selected_ops(const pg::Options &options);

/// These raise if there is none. A table's name is looked up in the current search path.
const Table &table_named(const char *name, const Shape &shape);
const Column &column_named(const char *name, const Table &table);

/// Columns that an option has named. In each shape of the table, such a column is the one that has the name, or else
/// the one that had it. So it is followed both through a rename and when another column takes its place.
struct NamedColumns {
    pg::Vector<const char *> names = {};
    pg::Vector<Oid> numbers = {};

    void add(const Column &column);
    /// Null if the shape has none.
    const Column *find(int index, const Table &table) const;
    bool has(const Column &column, const Table &table) const;
    /// For another table, whose columns have other numbers.
    NamedColumns by_name_alone() const;
};

/// What it wants of one table.
struct Choice {
    Oid table;
    /// Empty for all. The key's columns always come.
    std::optional<Bitmapset *> columns = {};
    /// Null if it wants every row.
    Bitmapset *key_columns = nullptr;
    /// Sorted. Each is an array with a value for each of those columns.
    pg::Vector<Jsonb *> keys = {};
    /// Null if it has none. The tree may be null by itself.
    const char *condition = nullptr;
    const char *condition_tree = nullptr;
    NamedColumns condition_columns = {};
    /// Null if the key decides. The stored places of partitions mean something only while each change stays in the
    /// partition that it was in, so these two change only together with those.
    const char *partition_table = nullptr;
    NamedColumns partition_columns = {};

    bool wants(const Table &of, const Column &column) const;
    /// Whether the column has a part in which rows it gets, or in which partition.
    bool goes_by(const Table &of, const Column &column) const;
    bool uses(const Table &of, const Column &column) const { return wants(of, column) || goes_by(of, column); }
    bool wants_key(Jsonb *key) const;
};

class Selection {
  public:
    /// Names are looked up in the current search path. Raises unless they are in the shape.
    static Selection parse(const pg::Options &options, const Shape &shape);
    static Selection load(feed::ConsumerId group, Snapshot snapshot);
    void store(feed::ConsumerId group) const;

    /// From now on it also wants the other's tables, columns and keys.
    void add(const Selection &other);
    /// The same for only those of the other's tables that the shape lacks.
    void add_gone(const Selection &other, const Shape &shape);
    /// From now on it puts each change in the partition in which the other does.
    void partition_like(const Selection &other);
    /// From now on it wants of the table what it wants of the one whose name that has taken. Raises if it cannot.
    void add_successor(Oid old, const Table &table);
    /// For each key that has the old label of this enum, it also wants the one that has the new.
    void add_renamed_keys(Oid type, const char *old_label, const char *new_label);

    /// One that wants nothing of these tables. It is not for storing.
    Selection without(std::span<const Oid> tables) const;
    Selection only(Oid table) const;

    /// Empty if it wants nothing of the table.
    std::optional<Choice> choice_for(Oid table) const;
    /// Those that decide the partition of the table's rows. One that the shape lacks is left out.
    pg::Vector<const Column *> partition_columns(const Table &table) const;
    /// The tables that it wants, and that are not gone.
    Shape applied_to(const Shape &shape) const;

    uint64 tables_fingerprint(const Shape &shape) const;
    /// Of the names, types and keys under which it gets their changes.
    uint64 mapping_fingerprint(const Shape &shape) const;
    /// Of which tables it reads, and what decides their changes' partitions.
    uint64 routing_fingerprint() const;
    /// Whether rows have come, gone or changed unseen with this shape of the table, in a way that shows to it.
    bool has_other_rows(const Table &table) const;
    /// Whether a change looks the same to it under both shapes of a table. A column's width does not show.
    bool looks_the_same(const Table &old, const Table &table) const;
    /// The members "columns" and "key" of a marker.
    pg::Json describe_columns(const Table *old, const Table &table) const;
    static pg::Json describe_key(const Table &table);

  private:
    Choice &choice_to_change(const Table &table);

    pg::Vector<Choice> choices_;
    bool wants_others_ = true;
    std::span<const Oid> left_out_;
    std::optional<Oid> only_;
};

} // namespace trickle::relay
