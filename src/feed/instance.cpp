#include "feed/instance.hpp"

#include "pg/audit.hpp"
#include "pg/catalog.hpp"
#include "pg/ddl.hpp"
#include "pg/json.hpp"
#include "pg/roles.hpp"

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "utils/uuid.h"
}

namespace trickle::feed {

/// A database that is made from a template has the template's seed, and an OID of its own.
Datum instance_id() {
    pg::Vector<pg::Row> rows = pg::Catalog("instance").select({});
    if (rows.size() != 1)
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("trickle_store.instance does not have exactly one row"),
                errhint("Dump the database, and restore it."));
    Datum digest = pg::sha256(psprintf("%s %u", OidOutputFunctionCall(F_UUID_OUT, rows[0][0]), MyDatabaseId));
    return pg::from_image(pg::payload(digest), UUID_LEN, false);
}

} // namespace trickle::feed

TRICKLE_SQL_FUNCTION(trickle_instance_id) {
    return trickle::feed::instance_id();
}

/// Nothing inside a database tells a physical clone from a failover, so its owner has to.
TRICKLE_SQL_FUNCTION(trickle_adopt_instance) {
    using namespace trickle;
    pg::audit(fcinfo);
    const char *database = get_database_name(MyDatabaseId);
    if (!pg::owns(DatabaseRelationId, MyDatabaseId))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_DATABASE, database);
    if (PG_ARGISNULL(0) || strcmp(TextDatumGetCString(PG_GETARG_DATUM(0)), database) != 0)
        ereport(
            ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
            errmsg("the confirmation is not the name of this database"),
            errhint("If this is a clone that lives on beside its original, pass %s.", quote_literal_cstr(database)));
    pg::run_as_extension_owner(
        [] { pg::run_sql("UPDATE trickle_store.instance SET seed = gen_random_uuid(), adopted_at = now()"); });
    PG_RETURN_VOID();
}
