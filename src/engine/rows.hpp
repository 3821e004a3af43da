// Rows as the engine passes them around. Two rows are the same row when their binary images are.
#pragma once

#include "pg/trees/nodes.hpp"
#include "pg/values/values.hpp"

namespace trickle::engine {

/// A row's values, which belong to someone else.
struct Row {
    const Datum *values;
    const bool *nulls;

    static Row of(TupleTableSlot *slot) {
        slot_getallattrs(slot);
        return {slot->tts_values, slot->tts_isnull};
    }
    /// The row without its first columns.
    Row after(int columns) const { return {values + columns, nulls + columns}; }
    /// For a row that starts with one.
    int64 weight() const { return DatumGetInt64(values[0]); }

    void copy_to(Datum *other_values, bool *other_nulls, int columns) const {
        std::copy_n(values, columns, other_values);
        std::copy_n(nulls, columns, other_nulls);
    }
    /// Fills a virtual slot, which has no more columns than the row.
    TupleTableSlot *store_in(TupleTableSlot *slot) const {
        ExecClearTuple(slot);
        copy_to(slot->tts_values, slot->tts_isnull, slot->tts_tupleDescriptor->natts);
        return ExecStoreVirtualTuple(slot);
    }
};

/// Room for a row's values.
struct RowBuffer {
    explicit RowBuffer(int columns) : values(pg::make_array<Datum>(columns)), nulls(pg::make_array<bool>(columns)) {}
    operator Row() const { return {values, nulls}; }

    void set(int column, Datum value, bool is_null = false) const {
        values[column] = value;
        nulls[column] = is_null;
    }

    Datum *values;
    bool *nulls;
};

/// Something that is called with each row of a result. It refers to a callable, and must not outlive it.
class RowSink {
  public:
    template <class Callable>
    RowSink(const Callable &callable)
        : callable_(&callable), call_([](const void *c, Row row) { (*static_cast<const Callable *>(c))(row); }) {}
    void operator()(Row row) const { call_(callable_, row); }

  private:
    const void *callable_;
    void (*call_)(const void *, Row);
};

/// The types of a row's columns, and the work that depends only on them.
class RowShape {
  public:
    explicit RowShape(std::span<const pg::ColumnType> types);

    int size() const { return columns_.size(); }
    pg::ColumnType type(int column) const { return columns_[column].type; }
    /// For tuples of these columns, with a bigint before or after them if asked.
    TupleDesc descriptor(int bigints_before = 0, int bigints_after = 0) const;

    /// Copies the row's datums, giving each value its one binary form: in line and not compressed.
    void normalize(Row row, Datum *values, bool *nulls) const;
    /// Of a value that is not null. It may point into `scratch`.
    std::string_view image(int column, Row row, Datum &scratch) const;
    Datum from_image(int column, std::string_view bytes) const {
        return pg::from_image(bytes, columns_[column].length, columns_[column].by_value);
    }
    /// A copy of the value, for a query.
    Node *constant(int column, Row row) const;
    bool same_value(int column, Row a, Row b) const;
    bool same(Row a, Row b) const;
    /// What trickle.row_hash() returns for these columns.
    int64 hash(Row row, std::span<const int> columns) const;

  private:
    struct Column {
        pg::ColumnType type;
        int16 length;
        bool by_value;
        bool is_composite;
    };
    pg::Vector<Column> columns_;
};

} // namespace trickle::engine
