#include "pg/carrier.hpp"

#include "pg/fence.hpp"
#include "pg/roles.hpp"
#include "pg/values.hpp"

extern "C" {
#include "catalog/pg_authid.h"
}

namespace trickle::pg {

namespace {

constexpr char reference_mark = '@';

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

Node *carrier_of(Oid relation) {
    return node(
        makeConst(carrier_type(), -1, InvalidOid, -1, CStringGetTextDatum(reference_to(relation)), false, false));
}

const char *carried_description(const Node *node) {
    const auto *value = reinterpret_cast<const Const *>(node);
    if (!IsA(node, Const) || value->consttype != carrier_type() || value->constisnull)
        return nullptr;
    const char *given = TextDatumGetCString(value->constvalue);
    return *given == reference_mark ? nullptr : given;
}

void require_known_format(int format, int latest, const char *of_what) {
    if (format > latest)
        ereport(ERROR, errcode(version_mismatch), errmsg("the definition of %s is in format %d", of_what, format),
                errdetail("This version of trickle reads formats up to %d.", latest),
                errhint("Install the version of trickle that made it, or a later one."));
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
    for (Describer describer : describers)
        if (const char *description = describer(relation, with_secrets))
            return CStringGetDatum(description);
    return CStringGetDatum(given);
}

} // namespace trickle::pg
