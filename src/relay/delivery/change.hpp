// A row of trickle.read_stream().
#pragma once

#include "pg/values/jsonb.hpp"

namespace trickle::relay {

struct Table;

/// A column's value, of the type that its table's shape says.
struct Cell {
    Datum value = 0;
    bool is_null = true;
    /// The feed lacks it, or it cannot be decoded.
    bool is_missing = false;
    /// It is missing because nobody selected the column when it was written.
    bool is_omitted = false;
    /// Of an update's new row.
    bool is_unchanged = false;
    /// The payload of the jsonb that it was when it was written, if its type is one that can be altered or dropped.
    std::string_view look = {};

    /// The content of a string, or else the JSON.
    std::string_view look_as_text() const {
        Datum json = pg::varlena_datum(look);
        JsonbValue scalar;
        return JsonbExtractScalar(&DatumGetJsonbP(json)->root, &scalar) && scalar.type == jbvString
                   ? pg::content_of(scalar)
                   : pg::json_text(json);
    }
};

/// How a reader wants rows.
enum class Form { Json, Cells };

struct Change {
    enum Field {
        epoch,
        position,
        ordinal,
        is_last,
        id,
        xid,
        commit_lsn,
        committed_at,
        relation,
        op,
        key,
        old_row,
        new_row,
        column_states,
        changed_columns,
        field_count
    };

    std::array<pg::NullableValue, field_count> fields = {};
    /// Null for a marker that stands between transactions.
    const Table *table = nullptr;
    /// Within one delivery, it changes whenever the tables' shape does.
    int64 version = 0;
    /// In Form::Cells these take the place of the fields from `key` on, and a snapshot's rows have no `id`. They have a
    /// cell for each of the table's columns, or are null where there is no such row.
    const Cell *old_cells = nullptr;
    const Cell *new_cells = nullptr;
    bool is_of_backfill = false;
    /// What decides its partition. Empty if the group has none, or if it is for them all.
    std::optional<uint64> partition_hash = {};

    pg::NullableValue &operator[](Field field) { return fields[field]; }
    const pg::NullableValue &operator[](Field field) const { return fields[field]; }
    Datum get(Field field) const { return fields[field].value_or(0); }
    int64 number(Field field) const { return DatumGetInt64(get(field)); }
    bool ends_transaction() const { return DatumGetBool(get(is_last)); }
};

/// A JSON object with a member for each field.
Datum change_as_json(const Change &change);
Change change_from_json(Datum object);
/// In those.
inline constexpr const char *change_id_member = "change_id";

/// A place in a stream. Everything up to it, and it too, has been read.
struct Place {
    static constexpr int64 whole = PG_INT64_MAX;

    int64 position;
    int64 ordinal = whole;

    auto operator<=>(const Place &) const = default;
    /// The last position that has been read whole.
    int64 passed() const { return ordinal == whole ? position : position - 1; }
};

} // namespace trickle::relay
