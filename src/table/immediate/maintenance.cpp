// A statement waits for its turn before it locks a row, and the tables are refreshed when it ends: by then its triggers
// and cascades have run, and all their changes are captured. What no statement's end has seen to, such as the writes of
// deferred triggers and of logical replication, is done before the commit.
#include "table/immediate/maintenance.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/pending.hpp"
#include "feed/capture/setup.hpp"
#include "pg/fence.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/triggers.hpp"
#include "table/immediate/immediate.hpp"
#include "table/refresh/refresh.hpp"

extern "C" {
#include "catalog/pg_authid.h"
#include "tcop/utility.h"
#include "utils/rls.h"
}

namespace trickle::table {

namespace {

/// Each link of a chain takes a round. Only a trigger that writes to its table's own source takes this many.
constexpr int max_rounds = 1000;

/// A relation that this transaction has written to.
struct Written {
    Oid relation;
    /// The outermost subtransaction level with a change.
    int level;
    /// The level at which its readers were brought up to date; zero while they are behind.
    int maintained_level;
};

pg::Vector<Written> written;
/// How many DDL commands are running, one within the other.
int ddl_depth = 0;
/// Whether DDL may have run that could not be followed: in a trigger, or as the command that loaded the library.
bool has_missed_ddl = false;
bool has_rebound_names = false;

ExecutorStart_hook_type next_start_hook = nullptr;
ExecutorEnd_hook_type next_end_hook = nullptr;
ProcessUtility_hook_type next_utility_hook = nullptr;

void note_write(Oid relation) {
    if (Written *known = std::ranges::find(written, relation, &Written::relation); known != written.end())
        known->maintained_level = 0;
    else
        pg::in_context(TopTransactionContext, [&] {
            written.push_back({relation, GetCurrentTransactionNestLevel(), 0});
        });
}

/// The writer need not be the one to tell: after an upgrade, capture is broken until the next refresh.
void before_write(Oid relation) {
    if (take_turn(relation))
        note_write(relation);
}

void bring_up_to_date(Oid table) {
    Request request{table, Upstream::Joined, Initiator::Writer};
    refresh(request);
}

template <class Work>
void with_own_snapshot(Work work) {
    MemoryContext scratch = pg::make_context("trickle maintenance");
    PushActiveSnapshot(GetTransactionSnapshot());
    pg::in_context(scratch, work);
    PopActiveSnapshot();
    MemoryContextDelete(scratch);
}

bool is_behind(const Written &entry) {
    return entry.maintained_level == 0;
}

/// A function that a statement calls may write too. If both concern one circle, that is for the statement's end.
bool is_ready(const Written &entry) {
    return is_behind(entry) && !is_amid_write(entry.relation);
}

/// Lets go of the relations that no IMMEDIATE table reads. Returns whether any is left behind.
bool take_turns() {
    written.keep_if([](const Written &entry) { return !is_behind(entry) || take_turn(entry.relation); });
    return std::ranges::any_of(written, is_behind);
}

void run_rounds(bool (*is_due)(const Written &)) {
    for (int round = 0; take_turns() && std::ranges::any_of(written, is_due); round++) {
        if (round == max_rounds)
            ereport(ERROR, errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
                    errmsg("IMMEDIATE stream tables still change after %d rounds of refreshes", max_rounds),
                    errhint("Look for a trigger on one of them that writes to a table that it reads."));
        with_own_snapshot([&] {
            pg::Vector<Oid> due;
            for (Written &entry : written)
                if (is_due(entry)) {
                    entry.maintained_level = GetCurrentTransactionNestLevel();
                    for (Oid table : immediate_readers(entry.relation))
                        due.intern(table);
                }
            // Mostly that is upstream first. Where it is not, the next round makes up for it.
            std::ranges::sort(due);
            std::ranges::for_each(due, bring_up_to_date);
        });
    }
}

bool is_between_statements() {
    return ddl_depth == 0 && !InSecurityRestrictedOperation() && !pg::is_running_own_sql() && !pg::is_in_trigger();
}

bool is_altered(Oid relation) {
    return CheckRelationOidLockedByMe(relation, ShareUpdateExclusiveLock, true);
}

bool has_row_security(Oid relation) {
    return check_enable_rls(relation, BOOTSTRAP_SUPERUSERID, true) != RLS_NONE;
}

/// The tables whose answer the command may have changed. To look at one is to wait for the locks on all that it reads.
pg::Vector<Oid> suspects_after(Node *statement) {
    // A new function can take the place of one that another's body names.
    if (IsA(statement, CreateFunctionStmt) || IsA(statement, AlterFunctionStmt) || IsA(statement, AlterEnumStmt) ||
        IsA(statement, AlterTSConfigurationStmt) || IsA(statement, AlterTSDictionaryStmt))
        return immediate_users_of_definitions();
    return immediate_readers(IsA(statement, AlterRoleStmt) || IsA(statement, GrantRoleStmt) ? has_row_security
                                                                                            : is_altered);
}

/// Whether the command may change what a name in a function's body stands for.
bool may_rebind_names(Node *statement) {
    constexpr NodeTag tags[] = {T_RenameStmt,       T_AlterObjectSchemaStmt, T_ViewStmt,       T_DefineStmt,
                                T_CreateDomainStmt, T_AlterDomainStmt,       T_CreateEnumStmt, T_CompositeTypeStmt,
                                T_CreateCastStmt,   T_AlterCollationStmt};
    return std::ranges::count(tags, nodeTag(statement)) > 0 ||
           (IsA(statement, AlterTableStmt) && castNode(AlterTableStmt, statement)->objtype == OBJECT_TYPE) ||
           (IsA(statement, DropStmt) && castNode(DropStmt, statement)->removeType != OBJECT_TABLE);
}

void follow_ddl(const pg::Vector<Oid> &suspects) {
    if (!suspects.empty())
        with_own_snapshot([&] {
            for (Oid table : suspects)
                if (!compile(table).is_as_last_refreshed(get_state(table)))
                    bring_up_to_date(table);
        });
}

bool is_writing(const PlannedStmt *plan) {
    return plan->resultRelations != NIL;
}

void on_executor_start(QueryDesc *query, int flags) {
    (next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
    const PlannedStmt *plan = query->plannedstmt;
    if (flags & EXEC_FLAG_EXPLAIN_ONLY)
        return;
    if (is_writing(plan))
        feed::begin_write(query->estate->es_query_cxt);
    for (int i = 0; i < list_length(plan->resultRelations); i++)
        before_write(rt_fetch(list_nth_int(plan->resultRelations, i), plan->rtable)->relid);
    // Whoever locks a row is about to change it, and would wait for a writer that waits for the row.
    for (const PlanRowMark *mark : pg::each<PlanRowMark>(plan->rowMarks))
        if (mark->markType <= ROW_MARK_NOKEYEXCLUSIVE && mark->waitPolicy == LockWaitBlock)
            take_turn(rt_fetch(mark->rti, plan->rtable)->relid);
}

void on_executor_end(QueryDesc *query) {
    bool has_written = is_writing(query->plannedstmt) && !(query->estate->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY);
    (next_end_hook ? next_end_hook : standard_ExecutorEnd)(query);
    if (has_written)
        maintain_immediate_tables();
}

void on_utility(PlannedStmt *plan, const char *sql, bool is_read_only, ProcessUtilityContext context,
                ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
                QueryCompletion *completion) {
    auto run = [&] {
        (next_utility_hook ? next_utility_hook : standard_ProcessUtility)(plan, sql, is_read_only, context, parameters,
                                                                          environment, destination, completion);
    };
    Node *statement = plan->utilityStmt;
    bool is_copy_in = IsA(statement, CopyStmt) && castNode(CopyStmt, statement)->is_from;
    // These have the level of the statement that they name.
    bool is_wrapper = IsA(statement, ExplainStmt) || IsA(statement, ExecuteStmt) || IsA(statement, PrepareStmt);
    if (is_copy_in && !XactReadOnly)
        before_write(RangeVarGetRelid(castNode(CopyStmt, statement)->relation, NoLock, true));
    if (is_wrapper || GetCommandLogLevel(statement) != LOGSTMT_DDL) {
        bool may_write = is_copy_in || IsA(statement, TruncateStmt) || IsA(statement, ConstraintsSetStmt);
        MemoryContext copying = is_copy_in ? pg::make_context("trickle copy", CurTransactionContext) : nullptr;
        if (copying)
            feed::begin_write(copying);
        run();
        if (copying)
            MemoryContextDelete(copying);
        if (may_write)
            maintain_immediate_tables();
        return;
    }

    ddl_depth++;
    PG_TRY();
    { run(); }
    PG_FINALLY();
    { ddl_depth--; }
    PG_END_TRY();
    has_rebound_names |= OidIsValid(MyDatabaseId) && !pg::is_running_own_sql() && may_rebind_names(statement);
    if (OidIsValid(MyDatabaseId) && is_between_statements())
        follow_ddl(suspects_after(statement));
    else if (pg::is_in_trigger())
        has_missed_ddl = true;
    maintain_immediate_tables();
}

void on_transaction(XactEvent event, void *) {
    bool looks_for_ddl = std::exchange(has_missed_ddl, false), looks_at_names = std::exchange(has_rebound_names, false);
    if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE) {
        written = {};
        return;
    }
    if (looks_for_ddl && TransactionIdIsValid(GetTopTransactionIdIfAny()))
        follow_ddl(immediate_readers(is_altered));
    // Only now, since a name may stand for nothing between two steps of a swap. If it still does, the query has no
    // answer.
    if (looks_at_names && TransactionIdIsValid(GetTopTransactionIdIfAny()))
        for (Oid table : immediate_users_of_definitions())
            pg::attempt_on_data([&] { follow_ddl({table}); });
    run_rounds(is_behind);
}

void on_subtransaction(SubXactEvent event, SubTransactionId, SubTransactionId, void *) {
    int level = GetCurrentTransactionNestLevel();
    if (event == SUBXACT_EVENT_ABORT_SUB)
        written.keep_if([&](const Written &entry) { return entry.level < level; });
    for (Written &entry : written)
        if (event == SUBXACT_EVENT_ABORT_SUB && entry.maintained_level >= level) {
            entry.maintained_level = 0;
        } else if (event == SUBXACT_EVENT_COMMIT_SUB) {
            entry.level = std::min(entry.level, level - 1);
            entry.maintained_level = std::min(entry.maintained_level, level - 1);
        }
}

} // namespace

void install_maintenance() {
    has_missed_ddl = IsTransactionState();
    feed::set_change_listener(note_write);
    feed::is_read_by_writers = [](Oid relation) { return !immediate_readers(relation).empty(); };
    RegisterXactCallback(on_transaction, nullptr);
    RegisterSubXactCallback(on_subtransaction, nullptr);
    next_start_hook = std::exchange(ExecutorStart_hook, on_executor_start);
    next_end_hook = std::exchange(ExecutorEnd_hook, on_executor_end);
    next_utility_hook = std::exchange(ProcessUtility_hook, on_utility);
}

void maintain_immediate_tables() {
    if (take_turns() && is_between_statements())
        run_rounds(is_ready);
}

} // namespace trickle::table
