#include "table/definition/definition.hpp"

#include "pg/session/roles.hpp"
#include "pg/session/locks.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/purity.hpp"
#include "feed/consumers/consumer.hpp"
#include "pg/session/identity.hpp"
#include "pg/session/policy_guard.hpp"

namespace trickle::table {

namespace {

const pg::Catalog<Definition> definitions("definition", [](Definition &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("query_text", row.query_text);
    column("schedule", row.schedule);
    column("refresh_mode", row.mode, mode_names);
    column("is_suspended", row.is_suspended);
    column.null_if_empty("declared_key", row.key);
    column("pinned_settings", row.settings);
    column("notify_channel", row.notify_channel);
    column("is_set_aside", row.is_set_aside);
    column("is_external", row.is_external);
    column("frozen", row.frozen);
    column("partition_width", row.partition_width);
    column("is_fresh", row.is_fresh);
});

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

std::optional<Definition> find_definition(Oid table, Snapshot snapshot) {
    return definitions.find({table}, snapshot);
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
    return definitions.select({});
}

void store_definition(const Definition &definition) {
    if (definition.is_external && definition.mode == RefreshMode::Immediate)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a stream table cannot be both IMMEDIATE and EXTERNAL"),
                errhint("Either its writers or its coordinator decide when it is refreshed. Choose one."));
    CacheInvalidateRelcacheByRelid(definition.table);
    if (!definitions.has({definition.table}))
        feed::add_consumer({definition.table, feed::ConsumerKind::StreamTable});
    definitions.put(definition);
    worker::survey_at_commit();
}

void require_operator(const Definition &definition) {
    if (pg::owns(RelationRelationId, definition.table))
        return;
    if (!pg::has_admin_role(pg::AdminRole::Operator))
        pg::require_owner(definition.table);
    if (definition.is_external)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of EXTERNAL stream table \"%s\"", get_rel_name(definition.table)),
                errhint("Its coordinator decides when it is refreshed, and an operator has no say."));
}

void warn_if_no_scheduler() {
    if (std::optional<worker::Absence> absent = worker::absence())
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("the schedule has no effect, because %s", absent->reason),
                errdetail("trickle.refresh_stream_table() works all the same."), errhint("%s", absent->hint));
}

void interrupt_refreshes(Oid table) {
    // Another may get the lock while the first is on its way out.
    for (bool goes_on = true; goes_on && !pg::try_lock(pg::Lock::Refresh, table, ExclusiveLock);) {
        goes_on = false;
        for (pid_t holder : pg::holders_of(pg::Lock::Refresh, table))
            goes_on |= worker::terminate_if_running(holder, "refresh");
        pg_usleep(goes_on ? 10 * core::millisecond : 0);
        CHECK_FOR_INTERRUPTS();
    }
}

void lock_table(Oid table) {
    pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
    LockRelationOid(table, AccessShareLock);
}

void remove_definition(Oid table) {
    definitions.remove({table});
    worker::survey_at_commit();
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
    pg::run_logged_in_as(owner, [&] {
        apply_settings(definition);
        pg::with_policy_guard([&] {
            if (may_see_messages)
                work(argument);
            else
                run_in_private(get_rel_name(definition.table), work, argument);
        });
    });
}

} // namespace trickle::table
