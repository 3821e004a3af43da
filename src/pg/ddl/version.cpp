#include "pg/ddl/version.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"

extern "C" {
#include "catalog/pg_extension.h"
#include "commands/dbcommands.h"
}

namespace trickle::pg {

namespace {

constexpr const char *library_version = CppAsString2(TRICKLE_VERSION);

/// Null unless the database has the extension, in a version that is not the library's.
const char *other_version() {
    const char *version = nullptr;
    Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ, CStringGetDatum("trickle"));
    SysScanDesc scan = systable_beginscan(catalog, ExtensionNameIndexId, true, nullptr, 1, &key);
    // An update's scripts go through the versions between.
    if (HeapTuple row = systable_getnext(scan);
        row && !(creating_extension && CurrentExtensionObject == form_of<FormData_pg_extension>(row).oid)) {
        bool is_null;
        std::string_view installed =
            payload(heap_getattr(row, Anum_pg_extension_extversion, RelationGetDescr(catalog), &is_null));
        if (installed != library_version)
            version = pnstrdup(installed.data(), installed.size());
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    return version;
}

} // namespace

bool is_installed() {
    return !creating_extension && OidIsValid(get_extension_oid("trickle", true));
}

bool hold_any_version() {
    Oid extension = get_extension_oid("trickle", true);
    if (OidIsValid(extension))
        LockDatabaseObject(ExtensionRelationId, extension, 0, AccessShareLock);
    return OidIsValid(extension) && extension == get_extension_oid("trickle", true);
}

bool is_other_version() {
    return other_version() != nullptr;
}

void report_other_version(int level) {
    if (const char *installed = other_version())
        ereport(level, errcode(version_mismatch),
                errmsg("the loaded trickle library is version %s, but database \"%s\" has version %s", library_version,
                       get_database_name(MyDatabaseId), installed),
                errdetail("Changes are still captured, but nothing follows them until the two agree."),
                errhint("Restart the server if a new library has been installed, and then run ALTER EXTENSION trickle "
                        "UPDATE."));
}

void check_version_for_call(FunctionCallInfo fcinfo) {
    // Triggers and aggregates have a context. Each kind of trigger decides for itself.
    if (fcinfo->context == nullptr)
        report_other_version(ERROR);
}

bool is_usable() {
    return is_installed() && !is_other_version();
}

bool hold_extension() {
    return hold_any_version() && !is_other_version();
}

} // namespace trickle::pg
