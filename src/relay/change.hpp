// A row of trickle.read_stream().
#pragma once

#include "pg/values.hpp"

namespace trickle::relay {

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

    pg::NullableValue &operator[](Field field) { return fields[field]; }
    Datum get(Field field) const { return fields[field].value_or(0); }
    int64 number(Field field) const { return DatumGetInt64(get(field)); }
    bool ends_transaction() const { return DatumGetBool(get(is_last)); }
};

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
