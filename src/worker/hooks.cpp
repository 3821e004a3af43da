// How ordinary backends keep the pool informed, and out of their way.
#include "pg/trees/nodes.hpp"
#include "pg/session/shared_memory.hpp"
#include "pg/ddl/version.hpp"
#include "worker/shared.hpp"

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "tcop/utility.h"
}

namespace trickle::worker {

namespace {

ProcessUtility_hook_type next_utility_hook = nullptr;

/// In the transaction's memory.
pg::Vector<Task> due_at_commit, due_at_release;
bool changes_databases = false;

Round survey_database(const Run &) {
    bool is_done = true;
    for (const Kind *kind : kinds)
        if (ErrorData *error = kind->survey ? pg::try_transaction(kind->survey) : nullptr) {
            if (!pg::is_busy(error))
                ereport(LOG, errcode(error->sqlerrcode),
                        errmsg("could not look for work for a trickle %s: %s", kind->name, error->message));
            is_done = false;
        }
    return is_done ? Round{} : Round::after(core::second);
}

void on_transaction(XactEvent event, void *) {
    if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
        return;
    if (pg::Vector<Task> due = std::exchange(due_at_commit, {}); event == XACT_EVENT_COMMIT)
        due_at_release = due;
    if (std::exchange(changes_databases, false))
        locked([] {
            shared->have_databases_changed = true;
            wake(shared->launcher);
        });
}

/// The server tells other processes of a commit's DDL only after on_transaction(). A worker that was summoned before
/// that could go by its caches, find nothing to do, and not be called again.
void on_release(ResourceReleasePhase phase, bool, bool, void *) {
    if (phase == RESOURCE_RELEASE_AFTER_LOCKS)
        for (const Task &task : std::exchange(due_at_release, {}))
            task.summon();
}

/// Ends our workers in a database that a command needs to itself. It takes the lock that the command will, so that
/// their replacements wait at the door until it is over.
void vacate(const char *name, LOCKMODE mode, bool may_be_current = false) {
    Oid database = get_database_oid(name, true);
    if (!OidIsValid(database) || (database == MyDatabaseId && !may_be_current) ||
        !pg::owns(DatabaseRelationId, database))
        return;
    LockSharedObject(DatabaseRelationId, database, 0, mode);
    for (int i = 0; i < std::ssize(shared->pool.workers()); i++) {
        auto own_pid = [&] { return shared->pool.workers()[i].database == database ? shared->processes[i].pid : 0; };
        pid_t pid = locked(own_pid, LW_SHARED);
        if (pid != 0)
            kill(pid, SIGTERM);
        // The server would not wait for one that holds a replication slot.
        while (pid != 0 && locked(own_pid, LW_SHARED) == pid) {
            pg_usleep(core::millisecond);
            CHECK_FOR_INTERRUPTS();
        }
    }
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
            vacate(defGetString(const_cast<DefElem *>(source)), ShareLock, true);
        else
            vacate("template1", ShareLock, true);
    } else if (IsA(statement, AlterDatabaseStmt)) {
        const auto *alter = castNode(AlterDatabaseStmt, statement);
        if (find_option(alter->options, "tablespace") || find_option(alter->options, "is_template"))
            vacate(alter->dbname, AccessExclusiveLock, !find_option(alter->options, "tablespace"));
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
    bool may_drop_extension = (IsA(statement, DropStmt) || IsA(statement, DropOwnedStmt)) && pg::is_installed();
    bool is_about_databases = make_way(statement);
    (next_utility_hook ? next_utility_hook : standard_ProcessUtility)(plan, sql, is_read_only, context, parameters,
                                                                      environment, destination, completion);
    changes_databases |= is_about_databases;
    // The extension's event triggers go with it. What a prepared transaction changed was forgotten when it was
    // prepared.
    if ((may_drop_extension && !pg::is_installed()) || (commits_prepared && pg::is_installed()))
        survey_at_commit();
}

/// Besides the server's launcher and ours, a quarter of the slots are left for parallel queries and the HTTP server.
int pool_size() {
    return std::clamp(max_worker_processes - 2 - std::max(2, max_worker_processes / 4), 2, Pool::max_workers - 2);
}

void attach(void *memory, bool is_new) {
    shared = static_cast<Shared *>(memory);
    if (!is_new)
        return;
    new (&shared->pool) Pool(pool_size());
    LWLockInitialize(&shared->lock, pg::new_tranche("trickle pool"));
    for (ConditionVariable &each : shared->round_ended)
        ConditionVariableInit(&each);
}

} // namespace

const Kind survey = {"survey", survey_database};

void Task::summon_at_commit() const {
    if (std::ranges::none_of(due_at_commit,
                             [&](const Task &due) { return due.kind_ == kind_ && due.number_ == number_; }))
        pg::in_context(TopTransactionContext, [&] { due_at_commit.push_back(*this); });
}

void survey_at_commit() {
    Task(survey).summon_at_commit();
}

void install() {
    RegisterXactCallback(on_transaction, nullptr);
    RegisterResourceReleaseCallback(on_release, nullptr);
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle pool", [] { return sizeof(Shared); }, attach});
    request_parcel_memory();
    BackgroundWorker launcher = pg::describe_process("launcher", "trickle_launcher_main");
    launcher.bgw_restart_time = 1;
    // pg_upgrade must find the databases unused.
    if (!IsBinaryUpgrade)
        RegisterBackgroundWorker(&launcher);
    next_utility_hook = std::exchange(ProcessUtility_hook, on_utility);
}

} // namespace trickle::worker
