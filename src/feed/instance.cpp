// trickle.adopt_instance(). Nothing inside a database tells a physical clone from a failover, so its owner has to.
#include "pg/ddl.hpp"
#include "pg/roles.hpp"

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
}

TRICKLE_SQL_FUNCTION(trickle_adopt_instance) {
    using namespace trickle;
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
