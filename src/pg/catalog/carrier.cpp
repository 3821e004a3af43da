#include "pg/catalog/carrier.hpp"

#include "pg/fence.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/values.hpp"
#include "pg/values/json.hpp"
#include "pg/trees/nodes.hpp"

extern "C" {
#include "catalog/pg_authid.h"
}

namespace trickle::pg {

namespace {

constexpr char reference_mark = '@';
/// 1 is that of 0.1.0, and does not name itself.
constexpr int carrier_format = 2;

Vector<Describer> describers;

Oid carrier_type() {
    return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("definition"),
                           ObjectIdGetDatum(get_namespace_oid("trickle", false)));
}

} // namespace

void add_describer(Describer describer) {
    in_context(TopMemoryContext, [&] { describers.push_back(describer); });
}

const char *reference_to(Oid relation) {
    return psprintf("%c%u", reference_mark, relation);
}

const char *carried_text(Json description) {
    return Options(description.jsonb())
        .merged_with(Options(Json::object({{"format", Json::number(carrier_format)}}).jsonb()))
        .json()
        .source;
}

Node *carrier_of(const char *given) {
    return node(makeConst(carrier_type(), -1, InvalidOid, -1, CStringGetTextDatum(given), false, false));
}

std::optional<Options> read_carrier(Node *expression, const char *of_what) {
    while (IsA(expression, CoerceViaIO))
        expression = node(castNode(CoerceViaIO, expression)->arg);
    const auto *value = reinterpret_cast<const Const *>(expression);
    if (!IsA(expression, Const) || value->constisnull)
        return std::nullopt;
    // In 0.1.0 a stream table had an array of options, a property graph its statement, and the others jsonb.
    Datum description = value->constvalue;
    if (value->consttype == TEXTARRAYOID)
        description = Json::object({{"options", string_array(text_array_items(description))}}).jsonb();
    else if (value->consttype == TEXTOID)
        description = Json::object({{"statement", Json::string(c_string(description))}}).jsonb();
    else if (value->consttype == carrier_type() && *c_string(description) != reference_mark)
        description = Json{c_string(description)}.jsonb();
    else if (value->consttype != JSONBOID)
        return std::nullopt;
    if (int format = Options(description).integer("format", 1); format > carrier_format)
        ereport(ERROR, errcode(version_mismatch), errmsg("the definition of %s is in format %d", of_what, format),
                errdetail("This version of trickle reads formats up to %d.", carrier_format),
                errhint("Install the version of trickle that made it, or a later one."));
    return Options(description);
}

TRICKLE_ROW_FUNCTION(trickle_definition_in) {
    return CStringGetTextDatum(PG_GETARG_CSTRING(0));
}

/// It does not ask for the version, since dumps go on while the library and the database have different ones.
TRICKLE_ROW_FUNCTION(trickle_definition_out) {
    const char *given = TextDatumGetCString(PG_GETARG_DATUM(0));
    // pg_upgrade keeps a relation's OID, and our tables.
    Oid relation = *given == reference_mark && !IsBinaryUpgrade ? atooid(given + 1) : InvalidOid;
    if (!exists(relation))
        return CStringGetDatum(given);
    // A backup must be whole, and pg_read_all_data is there to make one.
    bool with_secrets = owns(RelationRelationId, relation) || has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_DATA);
    // The second is for a relation that is newer than the snapshot.
    for (Snapshot snapshot : {ActiveSnapshotSet() ? GetActiveSnapshot() : nullptr, Snapshot()})
        for (Describer describer : describers)
            if (std::optional<Json> description = describer(relation, snapshot, with_secrets))
                return CStringGetDatum(carried_text(*description));
    return CStringGetDatum(given);
}

} // namespace trickle::pg
