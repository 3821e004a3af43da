#include "relay/delivery/change.hpp"

#include "pg/values/json_values.hpp"
#include "pg/values/options.hpp"

namespace trickle::relay {

namespace {

struct Member {
    const char *name;
    Oid type;
};

constexpr Member members[Change::field_count] = {{"epoch", INT8OID},
                                                 {"stream_position", INT8OID},
                                                 {"ordinal", INT8OID},
                                                 {"is_last", BOOLOID},
                                                 {change_id_member, TEXTOID},
                                                 {"xid", INT8OID},
                                                 {"commit_lsn", PG_LSNOID},
                                                 {"committed_at", TIMESTAMPTZOID},
                                                 {"relation", TEXTOID},
                                                 {"op", TEXTOID},
                                                 {"key", JSONBOID},
                                                 {"old", JSONBOID},
                                                 {"new", JSONBOID},
                                                 {"column_states", JSONBOID},
                                                 {"changed_columns", TEXTARRAYOID}};

} // namespace

Datum change_as_json(const Change &change) {
    std::array<JsonbPair, Change::field_count> pairs;
    for (int i = 0; const pg::NullableValue &field : change.fields) {
        pairs[i] = {pg::json_string(members[i].name),
                    field ? pg::JsonType::of(members[i].type)->convert(*field) : JsonbValue{jbvNull}};
        i++;
    }
    return pg::jsonb_datum(pg::sorted_json_object(pairs));
}

Change change_from_json(Datum object) {
    pg::Options json(object);
    Change change;
    for (int i = 0; const Member &member : members) {
        Oid input, parameter;
        getTypeInputInfo(member.type, &input, &parameter);
        if (json.has(member.name))
            change.fields[i] = member.type == TEXTARRAYOID
                                   ? pg::text_array(json.strings(member.name).span())
                                   : OidInputFunctionCall(input, pstrdup(json.text(member.name)), parameter, -1);
        i++;
    }
    return change;
}

} // namespace trickle::relay
