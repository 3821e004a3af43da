// Conversions between datums and plain values.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

/// The bytes after the header of a variable-length value, fetched and decompressed if need be.
inline std::string_view payload(Datum value) {
    auto *plain = reinterpret_cast<varlena *>(DatumGetPointer(value));
    if (VARATT_IS_EXTERNAL(plain) || VARATT_IS_COMPRESSED(plain))
        plain = detoast_attr(plain);
    return {VARDATA_ANY(plain), VARSIZE_ANY_EXHDR(plain)};
}

/// Writes those bytes to `out`, with no second copy of a large value in memory.
void copy_payload(Datum value, char *out);

/// A variable-length value with this payload.
inline Datum varlena_datum(std::string_view bytes) {
    return PointerGetDatum(cstring_to_text_with_len(bytes.data(), static_cast<int>(bytes.size())));
}

inline void append(StringInfo out, std::string_view bytes) {
    appendBinaryStringInfo(out, bytes.data(), static_cast<int>(bytes.size()));
}

/// A value's binary image: its bytes with no header or compression. `value` must outlive the result.
inline std::string_view image(const Datum &value, int16 length, bool by_value, Datum &scratch) {
    if (by_value) {
        store_att_byval(&scratch, value, length);
        return {reinterpret_cast<const char *>(&scratch), static_cast<std::size_t>(length)};
    }
    return length > 0 ? std::string_view(DatumGetPointer(value), length) : payload(value);
}

/// The reverse of image(). The result is a copy.
inline Datum from_image(std::string_view bytes, int16 length, bool by_value) {
    if (length < 0)
        return varlena_datum(bytes);
    Datum aligned = 0;
    void *room = by_value ? &aligned : palloc(length);
    memcpy(room, bytes.data(), length);
    return fetch_att(room, by_value, length);
}

using NullableValue = std::optional<Datum>;

inline const char *c_string(Datum value) {
    return TextDatumGetCString(value);
}

inline NullableValue text_or_null(const char *string) {
    return string ? NullableValue(CStringGetTextDatum(string)) : std::nullopt;
}

Datum int2_array(const Bitmapset *numbers);
Bitmapset *int2_array_members(Datum array);
Datum oid_array(std::span<const Oid> oids);
Vector<Oid> oid_array_items(Datum array);
/// In these two, a null pointer stands for a null element.
Datum text_array(std::span<const char *const> items);
Vector<const char *> text_array_items(Datum array);

template <class Form>
const Form &form_of(HeapTuple tuple) {
    return *reinterpret_cast<const Form *>(GETSTRUCT(tuple));
}

inline bool exists(Oid relation) {
    return SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relation));
}
/// False if it is missing.
bool is_permanent(Oid relation);
/// With its out-of-line values and what is dead. Zero if it is missing.
int64 table_size(Oid table);

/// Each item's text, with commas between.
template <class Range, class Text = std::identity>
const char *joined(const Range &items, Text text_of = {}) {
    StringInfo all = makeStringInfo();
    for (const auto &item : items)
        appendStringInfo(all, "%s%s", all->len > 0 ? ", " : "", text_of(item));
    return all->data;
}

/// `schema.name`, quoted for SQL.
const char *qualified_name(Oid relation);
/// The table whose new rows this one is being filled with. Invalid for any other.
Oid replaced_by(Oid relation);

/// The row that a function returns.
Datum result_row(FunctionCallInfo fcinfo, std::span<const NullableValue> values);
inline Datum result_row(FunctionCallInfo fcinfo, std::initializer_list<NullableValue> values) {
    return result_row(fcinfo, std::span(values));
}
/// Adds a row to the result of a function that has called InitMaterializedSRF.
void return_row(FunctionCallInfo fcinfo, std::span<const NullableValue> values);
inline void return_row(FunctionCallInfo fcinfo, std::initializer_list<NullableValue> values) {
    return_row(fcinfo, std::span(values));
}

} // namespace trickle::pg
