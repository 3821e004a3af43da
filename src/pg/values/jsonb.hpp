// Building and printing the server's jsonb values.
#pragma once

#include "pg/values/values.hpp"

extern "C" {
#include "utils/jsonb.h"
}

namespace trickle::pg {

void append_json_string(StringInfo out, std::string_view text);

JsonbValue json_string(std::string_view text);
JsonbValue json_tree(Datum jsonb);
JsonbValue json_array(std::span<JsonbValue> elements);
/// The members must be in jsonb's order.
JsonbValue json_object(std::span<JsonbPair> members);
bool precedes_in_jsonb(std::string_view a, std::string_view b);
/// Puts the members in that order first.
JsonbValue sorted_json_object(std::span<JsonbPair> members);
Datum jsonb_datum(JsonbValue value);

/// Of a string. It is no copy.
inline std::string_view content_of(const JsonbValue &string) {
    return {string.val.string.val, static_cast<Size>(string.val.string.len)};
}

const char *json_text(Datum jsonb);
const char *json_text(JsonbValue *value);

} // namespace trickle::pg
