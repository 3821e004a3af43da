#include "pg/values/json.hpp"

extern "C" {
#include "mb/pg_wchar.h"
#include "utils/json.h"
}

namespace trickle::pg {

Json Json::string(const char *value) {
    if (value == nullptr)
        return {"null"};
    StringInfo text = makeStringInfo();
    escape_json(text, value);
    return {text->data};
}

Json Json::hex(Datum bytes) {
    return string(TextDatumGetCString(DirectFunctionCall2(binary_encode, bytes, CStringGetTextDatum("hex"))));
}

Json Json::array(const Vector<Json> &items) {
    StringInfo text = makeStringInfo();
    for (const Json &item : items)
        appendStringInfo(text, "%s%s", text->len > 0 ? "," : "", item.source);
    return {psprintf("[%s]", text->data)};
}

Json Json::array(std::span<const Oid> oids) {
    Vector<Json> items;
    for (Oid oid : oids)
        items.push_back(number(oid));
    return array(items);
}

Json Json::object(std::initializer_list<Member> members) {
    StringInfo text = makeStringInfo();
    for (const Member &member : members)
        appendStringInfo(text, "%s%s:%s", text->len > 0 ? "," : "", string(member.name).source, member.value.source);
    return {psprintf("{%s}", text->data)};
}

Datum Json::jsonb() const {
    return DirectFunctionCall1(jsonb_in, CStringGetDatum(source));
}

Datum Json::digest() const {
    const char *canonical = DatumGetCString(DirectFunctionCall1(jsonb_out, jsonb()));
    bool has_no_encoding = GetDatabaseEncoding() == PG_SQL_ASCII;
    return sha256(has_no_encoding ? canonical
                                  : pg_server_to_any(canonical, static_cast<int>(strlen(canonical)), PG_UTF8));
}

Datum sha256(std::string_view bytes) {
    return DirectFunctionCall1(sha256_bytea, varlena_datum(bytes));
}

} // namespace trickle::pg
