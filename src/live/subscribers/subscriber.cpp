#include "live/subscribers/subscriber.hpp"

#include "live/worker/capture.hpp"
#include "live/worker/signals.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"

namespace trickle::live {

Subscriber::Subscriber(const Definition &definition, const Parameters &parameters)
    : definition(definition), scope(Scope::of_session(definition)), parameters(parameters) {
    // A session that waits for events must not hold up DDL.
    Bound bound = {};
    if (ErrorData *error =
            pg::peek([&] { run_in_scope(definition, scope, [&] { bound = bind(definition, scope, parameters); }); }))
        ReThrowError(error);
    complete_scope(definition, bound, scope);
    identity = identity_of(definition, scope, parameters, bound);
}

std::optional<Result> Subscriber::find_shared() const {
    pg::Vector<Result> all = results_with(identity);
    return all.empty() ? std::nullopt : std::optional(all[0]);
}

bool Subscriber::await_worker(const core::Frontier &committed, bool only_guards, core::Microseconds patience) const {
    core::Microseconds deadline = pg::now() + patience;
    for (bool is_first = true;; is_first = false) {
        std::optional<State> state = find_state(definition.name);
        std::optional<Result> result = find_shared();
        if (!result || result->created_by == U64FromFullTransactionId(GetTopFullTransactionIdIfAny()))
            return true;
        bool is_safe = !state || result->error ||
                       (result->access == access_to(state->found_tables.span()) && !is_behind(*state, committed, true));
        // What a result has failed for may have been mended.
        if (is_safe && (only_guards || (state && !result->requeries.empty() && !(result->error && is_first) &&
                                        !is_behind(*state, committed, false) && !is_unsettled(*state))))
            return true;
        worker::Task task = task_of(state.value_or(State{}));
        if (pg::now() >= deadline) {
            if (!task.status().is_served)
                ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                        errmsg("the live worker is not running, so results stand still"),
                        errhint("Check that max_worker_processes has room for it, and look in the server log."));
            return is_safe;
        }
        Signal::of_query(definition.name).raise();
        if (!task.await_round(deadline))
            deadline = 0;
    }
}

std::optional<Rows> Subscriber::fetch(Result &result, Snapshot snapshot) const {
    std::optional<Rows> rows;
    run_in_scope(definition, scope, [&] {
        Bound bound = bind(definition, scope, parameters);
        if (pg::payload(identity_of(definition, scope, parameters, bound)) != pg::payload(identity))
            return;
        result.policy_version = bound.policy_version;
        PushActiveSnapshot(snapshot ? snapshot : GetLatestSnapshot());
        result.frontier = feed::committed_frontier(GetActiveSnapshot());
        rows = fetch_rows(definition, scope, bound.query);
        PopActiveSnapshot();
        check_rows(definition, scope, *rows);
    });
    return rows;
}

bool Subscriber::subscribe(int64 subscription) const {
    if (XactReadOnly)
        ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
                errmsg("cannot renew a live subscription in a read-only transaction"),
                errhint("Make this call again in one that may write."));
    // Or a drop would leave behind what it cannot see yet.
    LockDatabaseObject(ProcedureRelationId, definition.function, 0, AccessShareLock);
    if (find_function(definition.name) != definition.function)
        return false;
    add_subscription(definition, subscription, identity, scope.user(definition));
    if (find_shared())
        return true;

    Result result{.live_query = definition.name, .identity = identity, .scope = scope, .parameters = parameters};
    result.access = access_to(find_state(definition.name).value_or(State{}).found_tables.span());
    std::optional<Rows> rows = fetch(result);
    if (!rows)
        return false;
    add_result(result, *rows);
    post_notice(definition.name, identity);
    pg::wait_point("live_subscribed");
    return true;
}

Token new_subscription(const char *name, Datum parameters) {
    for (int64 id = new_id();;) {
        CHECK_FOR_INTERRUPTS();
        Definition definition = get_definition(name);
        Parameters values = parameters_for(definition, parameters);
        if (Subscriber subscriber(definition, values); subscriber.subscribe(id))
            return {.live_query = name,
                    .parameters = values,
                    .scope = pg::payload(subscriber.scope.digest(definition)),
                    .subscription = id,
                    .expires_at = GetCurrentTimestamp() + definition.token_ttl};
    }
}

Parameters parameters_for(const Definition &definition, Datum array) {
    require_grant(definition);
    Parameters values;
    run_in_scope(definition, Scope::of_session(definition), [&] { values = read_parameters(definition, array); });
    return values;
}

void require_own(const Token &token, const Definition &definition) {
    if (pg::payload(Scope::of_session(definition).digest(definition)) != token.scope)
        refuse_token("It is for another role, or for other values of the scope settings.");
}

} // namespace trickle::live
