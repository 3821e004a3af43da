#include "feed/identity.hpp"

#include "audit/audit.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/values/json.hpp"
#include "pg/session/roles.hpp"
#include "core/hash.hpp"

#include <sys/stat.h>

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "utils/uuid.h"
}

namespace trickle::feed {

namespace {

struct Instance {
    Datum seed;
    std::optional<TimestampTz> adopted_at;
};

const pg::Catalog<Instance> instances("instance", [](Instance &row, pg::Columns &column) {
    column("seed", row.seed, UUIDOID);
    column("adopted_at", row.adopted_at, TIMESTAMPTZOID);
});

} // namespace

/// A database that is made from a template has the template's seed, and an OID of its own.
Datum instance_id() {
    pg::Vector<Instance> rows = instances.select({});
    if (rows.size() != 1)
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("trickle_store.instance does not have exactly one row"),
                errhint("Dump the database, and restore it."));
    // Each refresh asks, and the digest takes longer than reading the row.
    static std::optional<std::array<char, UUID_LEN>> known_seed;
    static std::array<char, UUID_LEN> id;
    if (!known_seed || memcmp(known_seed->data(), DatumGetPointer(rows[0].seed), UUID_LEN) != 0) {
        Datum digest = pg::sha256(psprintf("%s %u", OidOutputFunctionCall(F_UUID_OUT, rows[0].seed), MyDatabaseId));
        memcpy(id.data(), pg::payload(digest).data(), UUID_LEN);
        memcpy(known_seed.emplace().data(), DatumGetPointer(rows[0].seed), UUID_LEN);
    }
    return pg::from_image({id.data(), id.size()}, UUID_LEN, false);
}

Identity Identity::present() {
    TimeLineID timeline = RecoveryInProgress() ? 0 : GetWALInsertionTimeLine();
    // A server never rewrites this file, and a copy of it has another number or time.
    static struct stat file = {};
    if (file.st_ino == 0 && stat("PG_VERSION", &file) != 0)
        ereport(ERROR, errcode_for_file_access(), errmsg("could not stat file \"PG_VERSION\": %m"));
    core::Digest directory;
    directory.add(timeline);
    directory.add(file.st_ino);
    directory.add(file.st_mtime);
    Identity identity{GetSystemIdentifier(), MyDatabaseId, {}, timeline, directory.value()};
    memcpy(identity.instance.data(), DatumGetPointer(instance_id()), UUID_LEN);
    return identity;
}

Identity::Difference Identity::difference() const {
    Identity now = present();
    return {system_identifier != now.system_identifier, database != now.database || instance != now.instance,
            timeline != now.timeline, data_directory != now.data_directory};
}

void Identity::bind(pg::Columns &column) {
    Datum uuid = PointerGetDatum(instance.data());
    column("system_identifier", system_identifier);
    column("database", database);
    column("instance_id", uuid, UUIDOID);
    column("timeline", timeline);
    column("data_directory", data_directory);
    memmove(instance.data(), DatumGetPointer(uuid), UUID_LEN);
}

} // namespace trickle::feed

TRICKLE_SQL_FUNCTION(trickle_instance_id) {
    return trickle::feed::instance_id();
}

/// Nothing inside a database tells a physical clone from a failover, so its owner has to.
TRICKLE_SQL_FUNCTION(trickle_adopt_instance) {
    using namespace trickle;
    audit::record(fcinfo);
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
