#include "table/definition.hpp"

#include "pg/duties.hpp"
#include "pg/locks.hpp"
#include "pg/fence.hpp"
#include "plan/purity.hpp"

namespace trickle::table {

SchedulerHooks scheduler_hooks;

namespace {

constexpr pg::Catalog definitions("definition");

Definition definition_from(const pg::Row &row) {
    return {.table = row.oid(0),
            .query_text = row.string(1),
            .schedule = row.string(2),
            .mode = row.keyword<RefreshMode>(3, mode_names),
            .is_suspended = DatumGetBool(row[4]),
            .key = row.is_null(5) ? pg::Vector<const char *>() : pg::text_array_items(row[5]),
            .settings = pg::text_array_items(row[6]),
            .notify_channel = row.string(7),
            .is_set_aside = DatumGetBool(row[8]),
            .is_external = DatumGetBool(row[9])};
}

void apply_settings(const Definition &definition) {
    for (const char *name : plan::pinned_settings())
        pg::set_locally(name, definition.setting(name));
    pg::set_locally("row_security", "on");
    pg::apply_login_limits();
}

/// Whether the error comes from the surroundings rather than from the data, and tells the caller to try again.
bool is_transient(int code) {
    return ERRCODE_TO_CATEGORY(code) == ERRCODE_TRANSACTION_ROLLBACK ||
           ERRCODE_TO_CATEGORY(code) == ERRCODE_OPERATOR_INTERVENTION || code == ERRCODE_LOCK_NOT_AVAILABLE;
}

void run_in_private(const char *table_name, void (*work)(void *), void *argument) {
    pg::set_locally("client_min_messages", "error");
    MemoryContext context = CurrentMemoryContext;
    PG_TRY();
    { work(argument); }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        ErrorData *error = CopyErrorData();
        if (is_transient(error->sqlerrcode))
            PG_RE_THROW();
        FlushErrorState();
        error->elevel = LOG_SERVER_ONLY;
        ThrowErrorData(error);
        ereport(ERROR, errcode(error->sqlerrcode),
                errmsg("stream table \"%s\" failed with an error that only its owner may see", table_name),
                errhint("Ask its owner to refresh it, or look in the server log."));
    }
    PG_END_TRY();
}

} // namespace

core::Schedule Definition::parsed_schedule() const {
    return pg::call_core([&] {
        core::Schedule parsed = core::parse_schedule(schedule);
        return mode == RefreshMode::Immediate && !parsed.is_timed() ? core::parse_schedule("1s") : parsed;
    });
}

bool Definition::is_schedulable() const {
    return !is_suspended && !is_external && parsed_schedule().kind != core::Schedule::Kind::Manual;
}

pg::Vector<const char *> Definition::settings_and_defaults() const {
    pg::Vector<const char *> all = settings.copy();
    all.append(pg::login_settings(pg::owner_of(table)));
    return all;
}

std::optional<Definition> find_definition(Oid table) {
    std::optional<pg::Row> row = definitions.find({table});
    return row ? std::optional(definition_from(*row)) : std::nullopt;
}

Definition get_definition(Oid table) {
    std::optional<Definition> definition = find_definition(table);
    const char *name = get_rel_name(table);
    if (name == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("stream table with OID %u does not exist", table));
    if (!definition)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not a stream table", name),
                errhint("The view trickle.stream_tables lists them."));
    return *definition;
}

pg::Vector<Definition> all_definitions() {
    pg::Vector<Definition> all;
    for (const pg::Row &row : definitions.select({}))
        all.push_back(definition_from(row));
    return all;
}

void store_definition(const Definition &definition) {
    if (definition.is_external && definition.mode == RefreshMode::Immediate)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a stream table cannot be both IMMEDIATE and EXTERNAL"),
                errhint("Either its writers or its coordinator decide when it is refreshed. Choose one."));
    CacheInvalidateRelcacheByRelid(definition.table);
    definitions.put(
        {definition.table},
        {definition.table, pg::text_or_null(definition.query_text), CStringGetTextDatum(definition.schedule),
         CStringGetTextDatum(mode_names[static_cast<int>(definition.mode)]), BoolGetDatum(definition.is_suspended),
         definition.key.empty() ? pg::NullableValue() : pg::text_array(definition.key.span()),
         pg::text_array(definition.settings.span()), pg::text_or_null(definition.notify_channel),
         BoolGetDatum(definition.is_set_aside), BoolGetDatum(definition.is_external)});
    scheduler_hooks.tables_changed();
}

void require_operator(const Definition &definition) {
    if (pg::owns(RelationRelationId, definition.table))
        return;
    if (!pg::has_duty(pg::Duty::Operator))
        pg::require_owner(definition.table);
    if (definition.is_external)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of EXTERNAL stream table \"%s\"", get_rel_name(definition.table)),
                errhint("Its coordinator decides when it is refreshed, and an operator has no say."));
}

void lock_table(Oid table) {
    pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
    LockRelationOid(table, AccessShareLock);
}

void remove_definition(Oid table) {
    definitions.remove({table});
    scheduler_hooks.tables_changed();
}

pg::Vector<const char *> current_settings() {
    pg::Vector<const char *> settings;
    for (const char *name : plan::pinned_settings()) {
        const char *value = GetConfigOption(name, false, false);
        // Unless it is named, the temporary schema of whoever refreshes would be searched first.
        if (strcmp(name, "search_path") == 0)
            value = *value ? psprintf("%s, pg_temp", value) : "pg_catalog, pg_temp";
        settings.push_back(psprintf("%s=%s", name, value));
    }
    return settings;
}

void run_as_table(const Definition &definition, void (*work)(void *), void *argument) {
    Oid owner = pg::owner_of(definition.table);
    bool may_see_messages = has_privs_of_role(GetUserId(), owner);
    pg::run_as(owner, [&] {
        apply_settings(definition);
        if (may_see_messages)
            work(argument);
        else
            run_in_private(get_rel_name(definition.table), work, argument);
    });
}

} // namespace trickle::table
