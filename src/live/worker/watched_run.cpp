#include "live/worker/watched_run.hpp"

#include "live/results/rows.hpp"
#include "pg/fence.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/trees/nodes.hpp"
#include "pg/session/process.hpp"
#include "pg/session/identity.hpp"

namespace trickle::live {

namespace {

struct Watch {
    MemoryContext context;
    pg::Vector<Oid> *tables;
    ExecutorStart_hook_type next_start_hook;
    needs_fmgr_hook_type next_function_hook;
} watch;

void note_tables(QueryDesc *query, int flags) {
    pg::Vector<Oid> read;
    for (const RangeTblEntry *entry :
         pg::each<RangeTblEntry>(query->sourceText == requery_text ? NIL : query->plannedstmt->rtable))
        if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW)
            read.push_back(entry->relid);
    for (Oid table : read)
        if (!watch.tables->contains(table) &&
            std::ranges::none_of(pg::ancestors_of(table).span(), [&](Oid parent) { return read.contains(parent); }))
            pg::in_context(watch.context, [&] { watch.tables->push_back(table); });
    (watch.next_start_hook ? watch.next_start_hook : standard_ExecutorStart)(query, flags);
}

/// That keeps the planner from inlining a set-returning function, whose tables would then pass for the query's own.
bool wants_own_call(Oid function) {
    return (function >= FirstNormalObjectId && get_func_retset(function)) ||
           (watch.next_function_hook && watch.next_function_hook(function));
}

} // namespace

ErrorData *run_watched(const Definition &definition, const Scope &scope, int timeout, pg::Vector<Oid> &tables_read,
                       void (*work)(void *), void *argument) {
    watch = {CurrentMemoryContext, &tables_read, std::exchange(ExecutorStart_hook, note_tables),
             std::exchange(needs_fmgr_hook, wants_own_call)};
    // A function that asks for session_user must not be told that it is the superuser.
    pg::become(scope.role);
    ErrorData *error = pg::peek([&] {
        const char *shown = pg::setting_in(scope.settings.span(), "role");
        pg::set_for_transaction("role", shown ? shown : GetUserNameFromId(scope.role, false));
        pg::with_timeout(timeout, [&] { run_in_scope(definition, scope, [&] { work(argument); }); });
    });
    // The timeout may have struck at the last moment.
    QueryCancelPending = false;
    pg::become(InvalidOid);
    ExecutorStart_hook = watch.next_start_hook;
    needs_fmgr_hook = watch.next_function_hook;
    if (error && error->sqlerrcode == ERRCODE_QUERY_CANCELED) {
        error->sqlerrcode = pg::requery_timed_out;
        error->message = psprintf("it was canceled, or took longer than its timeout of %d ms", timeout);
    }
    return error;
}

} // namespace trickle::live
