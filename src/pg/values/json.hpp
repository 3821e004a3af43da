// Building JSON documents, and their digests.
#pragma once

#include "pg/values/values.hpp"

extern "C" {
#include "mb/pg_wchar.h"
}

namespace trickle::pg {

/// The text of a JSON value.
struct Json {
    const char *source;

    /// Null for a null pointer.
    static Json string(const char *value);
    static Json number(int64 value) { return {psprintf(INT64_FORMAT, value)}; }
    static Json boolean(bool value) { return {value ? "true" : "false"}; }
    static Json hex(Datum bytes);
    static Json array(const Vector<Json> &items);
    static Json array(std::span<const Oid> oids);

    struct Member {
        const char *name;
        const Json &value;
    };
    static Json object(std::initializer_list<Member> members);

    Datum jsonb() const;
    /// SHA-256 of what `jsonb::text` gives for it, in UTF-8: keys in order of length and then of bytes, a space after
    /// each colon and comma.
    Datum digest() const;
};

Datum sha256(std::string_view bytes);

// Comparing and recoding strings.

/// Either may be null.
inline bool is_same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

inline Json string_array(const Vector<const char *> &strings) {
    Vector<Json> items;
    for (const char *string : strings)
        items.push_back(Json::string(string));
    return Json::array(items);
}

/// From the database's encoding. It may return its argument.
inline std::string_view to_utf8(std::string_view text) {
    if (GetDatabaseEncoding() == PG_UTF8)
        return text;
    const char *converted = pg_server_to_any(text.data(), static_cast<int>(text.size()), PG_UTF8);
    return converted == text.data() ? text : converted;
}

inline const char *from_utf8(std::string_view text) {
    return pg_any_to_server(pnstrdup(text.data(), text.size()), static_cast<int>(text.size()), PG_UTF8);
}

} // namespace trickle::pg
