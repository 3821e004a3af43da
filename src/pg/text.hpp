// Comparing and recoding strings.
#pragma once

#include "pg/json.hpp"

extern "C" {
#include "mb/pg_wchar.h"
}

namespace trickle::pg {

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
