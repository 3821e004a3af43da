// Binds the members of a struct to the columns of one of the extension's tables, by name and type. One function lists
// them, and serves to read a row, to write one, and to check the list against the SQL.
#pragma once

#include "pg/values/values.hpp"

namespace trickle::pg {

/// How a C++ type is stored: its usual SQL type, and the conversions from and to a datum.
template <class T>
struct Stored;

template <class T, Oid usual_type>
struct StoredByValue {
    static constexpr Oid type = usual_type;
    static T from(Datum value) { return static_cast<T>(value); }
    static NullableValue to(T value) { return static_cast<Datum>(value); }
};

template <class T, Oid usual_type, auto read, auto write>
struct StoredBy {
    static constexpr Oid type = usual_type;
    static T from(Datum value) { return read(value); }
    static NullableValue to(const T &value) { return write(value); }
};

template <>
struct Stored<bool> : StoredByValue<bool, BOOLOID> {};
template <>
struct Stored<int32> : StoredByValue<int32, INT4OID> {};
template <>
struct Stored<Oid> : StoredByValue<Oid, OIDOID> {};
template <>
struct Stored<int64> : StoredByValue<int64, INT8OID> {};
/// A Datum is this type too, so one is passed through as it is.
template <>
struct Stored<uint64> : StoredByValue<uint64, INT8OID> {};
template <>
struct Stored<double> : StoredBy<double, FLOAT8OID, DatumGetFloat8, Float8GetDatum> {};
template <>
struct Stored<const char *> : StoredBy<const char *, TEXTOID, c_string, text_or_null> {};
template <>
struct Stored<std::string_view> : StoredBy<std::string_view, BYTEAOID, payload, varlena_datum> {};
template <>
struct Stored<Bitmapset *> : StoredBy<Bitmapset *, INT2ARRAYOID, int2_array_members, int2_array> {};
template <>
struct Stored<Vector<Oid>> : StoredBy<Vector<Oid>, OIDARRAYOID, oid_array_items, oid_array> {};
template <>
struct Stored<Vector<const char *>> : StoredBy<Vector<const char *>, TEXTARRAYOID, text_array_items, text_array> {};

template <class T>
struct Stored<std::optional<T>> {
    static constexpr Oid type = Stored<T>::type;
    static std::optional<T> from(Datum value) { return Stored<T>::from(value); }
    static NullableValue to(const std::optional<T> &value) { return value ? Stored<T>::to(*value) : std::nullopt; }
};

/// One row on its way in or out. A null that is read leaves the member as it was.
class Columns {
  public:
    /// To read the tuple; with none, to write one.
    Columns(Relation table, HeapTuple tuple);

    template <class T>
    void operator()(const char *name, T &member, Oid type = Stored<T>::type) {
        int index = bind(name, type);
        if (is_writing())
            set(index, Stored<T>::to(member));
        else if (!nulls_[index])
            member = Stored<T>::from(values_[index]);
    }

    /// As the text of its name. One that is not known reads as the last.
    template <class Enum>
    requires std::is_enum_v<Enum>
    void operator()(const char *name, Enum &member, std::span<const char *const> names) {
        const char *text = names[static_cast<std::size_t>(member)];
        (*this)(name, text);
        member = static_cast<Enum>(std::find(names.begin(), names.end() - 1, std::string_view(text)) - names.begin());
    }

    /// NULL stands for zero, or for no items.
    template <class T>
    void null_if_empty(const char *name, T &member, Oid type = Stored<T>::type) {
        std::optional<T> value;
        if constexpr (requires { member.empty(); })
            value = member.empty() ? value : member;
        else
            value = member ? member : value;
        (*this)(name, value, type);
        member = value.value_or(T{});
    }

    /// As a bytea of the items, which have no padding.
    template <class T>
    void packed(const char *name, Vector<T> &items) {
        std::string_view bytes(items.empty() ? "" : reinterpret_cast<const char *>(items.begin()),
                               items.span().size_bytes());
        (*this)(name, bytes);
        for (; !is_writing() && bytes.size() >= sizeof(T); bytes.remove_prefix(sizeof(T)))
            memcpy(&items.push_back({}), bytes.data(), sizeof(T));
    }

    /// Where the row was read from, for Catalog::try_lock().
    void place(ItemPointerData &member) const { member = place_; }

  private:
    friend class CatalogTable;

    bool is_writing() const { return !ItemPointerIsValid(&place_); }
    /// Raises unless the table has such a column.
    int bind(const char *name, Oid type);
    /// Raises unless every column has been bound.
    void require_all() const;
    [[noreturn]] void refuse(const char *detail) const;
    void set(int index, NullableValue value) {
        values_[index] = value.value_or(0);
        nulls_[index] = !value;
    }

    Relation table_;
    Datum *values_;
    bool *nulls_;
    ItemPointerData place_ = {};
    int next_ = 0;
    int bound_count_ = 0;
};

} // namespace trickle::pg
