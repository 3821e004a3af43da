#include "pg/session/settings.hpp"

#include "pg/values/values.hpp"
#include "pg/session/process.hpp"

extern "C" {
#include "catalog/pg_db_role_setting.h"
}

namespace trickle::pg {

namespace {

bool is_placeholder(const config_generic *setting) {
    return setting->flags & GUC_CUSTOM_PLACEHOLDER;
}

/// The value in the configuration file or on the command line, as far as this session can tell.
const char *server_value(const config_generic *placeholder) {
    const char *value = reinterpret_cast<const config_string *>(placeholder)->reset_val;
    return value && placeholder->reset_source <= PGC_S_ARGV ? value : "";
}

} // namespace

const char *setting_in(std::span<const char *const> settings, const char *name) {
    std::size_t length = strlen(name);
    for (const char *setting : settings)
        if (pg_strncasecmp(setting, name, length) == 0 && setting[length] == '=')
            return setting + length + 1;
    return nullptr;
}

Vector<const char *> login_settings(Oid role) {
    Vector<const char *> settings;
    Relation catalog = table_open(DbRoleSettingRelationId, AccessShareLock);
    for (Oid whose : {role, InvalidOid})
        for (Oid database : {MyDatabaseId, InvalidOid}) {
            ScanKeyData keys[2];
            ScanKeyInit(&keys[0], Anum_pg_db_role_setting_setdatabase, BTEqualStrategyNumber, F_OIDEQ, database);
            ScanKeyInit(&keys[1], Anum_pg_db_role_setting_setrole, BTEqualStrategyNumber, F_OIDEQ, whose);
            SysScanDesc scan = systable_beginscan(catalog, DbRoleSettingDatidRolidIndexId, true, nullptr, 2, keys);
            bool is_null = true;
            HeapTuple row = systable_getnext(scan);
            Datum list =
                row ? heap_getattr(row, Anum_pg_db_role_setting_setconfig, RelationGetDescr(catalog), &is_null) : 0;
            if (!is_null)
                settings.append(text_array_items(list));
            systable_endscan(scan);
        }
    table_close(catalog, AccessShareLock);
    return settings;
}

int login_integer(Oid role, const char *name, int unit, int otherwise) {
    const char *own = setting_in(login_settings(role).span(), name);
    int value;
    return own && parse_int(own, &value, unit, nullptr) ? value : otherwise;
}

void apply_login_limits(Oid role) {
    constexpr const char *name = "temp_file_limit";
    if (const char *own = is_background() ? setting_in(login_settings(role).span(), name) : nullptr)
        set_config_option(name, own, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

bool is_custom_setting(const char *name) {
    return strchr(name, '.') && !strchr(name, '=') &&
           (!GetConfigOption(name, true, false) || (GetConfigOptionFlags(name, true) & GUC_CUSTOM_PLACEHOLDER));
}

const char *server_value_of(const char *name) {
    for (const config_generic *setting : all_settings())
        if (is_placeholder(setting) && pg_strcasecmp(setting->name, name) == 0)
            return server_value(setting);
    return "";
}

void set_for_transaction(const char *name, const char *value) {
    // From a lesser source, PGC_S_OVERRIDE included, it would become the session's default and never be undone.
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

void set_locally(const char *name, const char *value) {
    // Comparing is far cheaper than setting, and most pinned settings are the session's too.
    if (const char *current = GetConfigOption(name, true, false); !current || strcmp(current, value) != 0)
        set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

void set_custom_settings_locally(std::span<const char *const> settings) {
    Vector<const config_generic *> others;
    for (const config_generic *setting : all_settings())
        if (is_placeholder(setting) && !setting_in(settings, setting->name))
            others.push_back(setting);
    for (const config_generic *setting : others)
        set_locally(setting->name, server_value(setting));
    for (const char *setting : settings)
        if (const char *name = pnstrdup(setting, strcspn(setting, "=")); is_custom_setting(name))
            set_locally(name, setting_in(settings, name));
}

} // namespace trickle::pg
