#include "scheduler/hooks.hpp"

#include "feed/drain.hpp"
#include "feed/pending.hpp"
#include "pg/catalog.hpp"
#include "pg/nodes.hpp"
#include "scheduler/process.hpp"
#include "scheduler/service.hpp"
#include "table/definition.hpp"

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "tcop/utility.h"
}

namespace trickle::scheduler {

namespace {

ProcessUtility_hook_type next_utility_hook = nullptr;

/// What to tell once this transaction has committed.
struct News {
    bool tables_changed = false;
    bool databases_changed = false;
} news;

void announce_changed_sources(std::span<const Oid> sources) {
    Database *database = find_database(MyDatabaseId);
    if (database == nullptr)
        return;
    bool is_new = false;
    for (Oid source : sources)
        is_new |= database->changed.set(source);
    if (is_new)
        wake(database->scheduler);
}

void announce_changed_tables() {
    if (Database *database = find_database(MyDatabaseId)) {
        pg_atomic_exchange_u32(&database->reload, 1);
        wake(database->scheduler);
    }
    // Even if there is one: it may be about to end for lack of work.
    request_scheduler(MyDatabaseId);
}

void on_transaction(XactEvent event, void *) {
    if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
        return;
    News taken = std::exchange(news, {});
    if (event == XACT_EVENT_COMMIT && taken.tables_changed)
        announce_changed_tables();
    if (event == XACT_EVENT_COMMIT && taken.databases_changed)
        request_scheduler(InvalidOid);
}

/// Ends our processes in a database that a command needs to itself. It takes the lock that the command will,
/// so that their replacements wait at the door until it is over.
void vacate(const char *name, LOCKMODE mode) {
    Oid oid = get_database_oid(name, true);
    if (!OidIsValid(oid) || (!find_database(oid) && !feed::can_decode() && !has_services(oid) && !tenant.is_in(oid)) ||
        !pg::owns(DatabaseRelationId, oid))
        return;
    LockSharedObject(DatabaseRelationId, oid, 0, mode);
    feed::stop_decoder(oid);
    stop_services(oid);
    tenant.leave(oid);
    Database *database = find_database(oid);
    if (database == nullptr)
        return;
    auto terminate = [](const Presence &process) {
        if (pid_t pid = with_mutex([&] { return process.pid; }); pid != 0)
            kill(pid, SIGTERM);
    };
    terminate(database->scheduler);
    for (const Mailbox &mailbox : database->mailboxes)
        terminate(mailbox.worker);
}

const DefElem *find_option(List *options, const char *name) {
    for (const DefElem *option : pg::each<DefElem>(options))
        if (strcmp(option->defname, name) == 0 && option->arg)
            return option;
    return nullptr;
}

/// Returns whether the statement is one that changes which databases there are to look at.
bool make_way(Node *statement) {
    if (IsA(statement, DropdbStmt)) {
        vacate(castNode(DropdbStmt, statement)->dbname, AccessExclusiveLock);
    } else if (IsA(statement, CreatedbStmt)) {
        if (const DefElem *source = find_option(castNode(CreatedbStmt, statement)->options, "template"))
            vacate(defGetString(const_cast<DefElem *>(source)), ShareLock);
    } else if (IsA(statement, AlterDatabaseStmt)) {
        const auto *alter = castNode(AlterDatabaseStmt, statement);
        if (find_option(alter->options, "tablespace") || find_option(alter->options, "is_template"))
            vacate(alter->dbname, AccessExclusiveLock);
    } else if (IsA(statement, RenameStmt) && castNode(RenameStmt, statement)->renameType == OBJECT_DATABASE) {
        vacate(castNode(RenameStmt, statement)->subname, AccessExclusiveLock);
    } else {
        return false;
    }
    return true;
}

void on_utility(PlannedStmt *plan, const char *sql, bool is_read_only, ProcessUtilityContext context,
                ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
                QueryCompletion *completion) {
    Node *statement = plan->utilityStmt;
    bool commits_prepared =
        IsA(statement, TransactionStmt) && castNode(TransactionStmt, statement)->kind == TRANS_STMT_COMMIT_PREPARED;
    bool may_drop_extension = IsA(statement, DropStmt) || IsA(statement, DropOwnedStmt);
    bool changes_databases = make_way(statement);
    (next_utility_hook ? next_utility_hook : standard_ProcessUtility)(plan, sql, is_read_only, context, parameters,
                                                                      environment, destination, completion);
    news.databases_changed |= changes_databases;
    // The extension's event trigger goes with it, and so reports none of the stream tables that go too.
    news.tables_changed |= may_drop_extension && find_database(MyDatabaseId) && !pg::is_installed();
    // What a prepared transaction changed was forgotten when it was prepared. A reload rechecks every table.
    news.tables_changed |= commits_prepared && pg::is_installed();
}

void warn_if_absent() {
    if (std::optional<Absence> absent = absence())
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("the schedule has no effect, because %s", absent->reason),
                errdetail("trickle.refresh_stream_table() works all the same."), errhint("%s", absent->hint));
}

} // namespace

void install() {
    table::scheduler_hooks = {[] { news.tables_changed = true; }, warn_if_absent};
    if (!process_shared_preload_libraries_in_progress)
        return;
    request_shared_memory();
    request_service_memory();
    BackgroundWorker launcher = pg::describe_process("launcher");
    launcher.bgw_restart_time = 1;
    // pg_upgrade must find the databases unused.
    if (!IsBinaryUpgrade)
        RegisterBackgroundWorker(&launcher);
    feed::add_commit_listener(announce_changed_sources);
    RegisterXactCallback(on_transaction, nullptr);
    next_utility_hook = std::exchange(ProcessUtility_hook, on_utility);
}

std::optional<Absence> absence() {
    if (shared == nullptr)
        return Absence{"the scheduler is not loaded",
                       "Add trickle to shared_preload_libraries, and restart the server."};
    if (!enabled)
        return Absence{"the scheduler is switched off", "Set trickle.enabled to on, and reload the configuration."};
    HeapTuple database = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
    bool is_template = pg::form_of<FormData_pg_database>(database).datistemplate;
    ReleaseSysCache(database);
    if (is_template)
        return Absence{"this database is a template", "Schedules take effect in the databases that are made from it."};
    return std::nullopt;
}

void request_recheck() {
    if (Database *database = find_database(MyDatabaseId)) {
        pg_atomic_exchange_u32(&database->recheck, 1);
        wake(database->scheduler);
    }
}

} // namespace trickle::scheduler
