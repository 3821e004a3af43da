#include "pg/values/jsonb.hpp"

extern "C" {
#include "utils/json.h"
}

namespace trickle::pg {

namespace {

std::string_view stored_bytes(const JsonbValue &scalar) {
    if (scalar.type == jbvNumeric)
        return {reinterpret_cast<const char *>(scalar.val.numeric), VARSIZE_ANY(scalar.val.numeric)};
    return scalar.type == jbvString ? content_of(scalar) : "";
}

JEntry stored_type(const JsonbValue &scalar) {
    return scalar.type == jbvString    ? JENTRY_ISSTRING
           : scalar.type == jbvNumeric ? JENTRY_ISNUMERIC
           : scalar.type == jbvNull    ? JENTRY_ISNULL
           : scalar.val.boolean        ? JENTRY_ISBOOL_TRUE
                                       : JENTRY_ISBOOL_FALSE;
}

/// The bytes that JsonbValueToJsonb() would give, in a fraction of its time. Null unless the values are all scalars.
Jsonb *flat_object(std::span<const JsonbPair> members) {
    Size start = offsetof(Jsonb, root.children) + 2 * members.size() * sizeof(JEntry), room = start;
    for (const JsonbPair &member : members) {
        if (member.value.type > jbvBool)
            return nullptr;
        room += member.key.val.string.len + stored_bytes(member.value).size() + ALIGNOF_INT;
    }
    if (room > JENTRY_OFFLENMASK)
        return nullptr;
    char *bytes = static_cast<char *>(palloc(room));
    auto *object = reinterpret_cast<Jsonb *>(bytes);
    Size size = start;
    for (Size i = 0; i < 2 * members.size(); i++) {
        const JsonbValue &scalar = i < members.size() ? members[i].key : members[i - members.size()].value;
        Size before = size;
        while (scalar.type == jbvNumeric && size != INTALIGN(size))
            bytes[size++] = 0;
        size = std::ranges::copy(stored_bytes(scalar), bytes + size).out - bytes;
        object->root.children[i] =
            stored_type(scalar) | (i % JB_OFFSET_STRIDE == 0 ? JENTRY_HAS_OFF | (size - start) : size - before);
    }
    object->root.header = JB_FOBJECT | members.size();
    SET_VARSIZE(object, size);
    return object;
}

} // namespace

/// escape_json() takes a byte at a time, and most strings need nothing of it.
void append_json_string(StringInfo out, std::string_view text) {
    if (std::ranges::any_of(text, [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == '\\'; }))
        return escape_json(out, pnstrdup(text.data(), text.size()));
    appendStringInfoCharMacro(out, '"');
    append(out, text);
    appendStringInfoCharMacro(out, '"');
}

JsonbValue json_string(std::string_view text) {
    return {jbvString, {.string = {static_cast<int>(text.size()), const_cast<char *>(text.data())}}};
}

JsonbValue json_tree(Datum jsonb) {
    JsonbContainer *root = &DatumGetJsonbP(jsonb)->root;
    JsonbValue value{}, *tree = &value;
    if (JsonbExtractScalar(root, &value))
        return value;
    JsonbParseState *state = nullptr;
    JsonbIterator *walk = JsonbIteratorInit(root);
    while (JsonbIteratorToken token = JsonbIteratorNext(&walk, &value, false))
        tree = pushJsonbValue(&state, token, token < WJB_BEGIN_ARRAY ? &value : nullptr);
    return *tree;
}

JsonbValue json_array(std::span<JsonbValue> elements) {
    return {jbvArray, {.array = {static_cast<int>(elements.size()), elements.data(), false}}};
}

JsonbValue json_object(std::span<JsonbPair> members) {
    return {jbvObject, {.object = {static_cast<int>(members.size()), members.data()}}};
}

bool precedes_in_jsonb(std::string_view a, std::string_view b) {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
}

JsonbValue sorted_json_object(std::span<JsonbPair> members) {
    std::ranges::sort(members, precedes_in_jsonb, [](const JsonbPair &member) { return content_of(member.key); });
    return json_object(members);
}

Datum jsonb_datum(JsonbValue value) {
    if (Jsonb *flat = value.type == jbvObject
                          ? flat_object({value.val.object.pairs, static_cast<Size>(value.val.object.nPairs)})
                          : nullptr)
        return PointerGetDatum(flat);
    return PointerGetDatum(JsonbValueToJsonb(&value));
}

const char *json_text(Datum jsonb) {
    return JsonbToCString(nullptr, &DatumGetJsonbP(jsonb)->root, 0);
}

const char *json_text(JsonbValue *value) {
    return json_text(PointerGetDatum(JsonbValueToJsonb(value)));
}

} // namespace trickle::pg
