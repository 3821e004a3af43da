#include "live/subscriber.hpp"

#include "live/capture.hpp"
#include "live/signals.hpp"
#include "live/subscription.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"

extern "C" {
#include "tcop/utility.h"
}

namespace trickle::live {

namespace {

constexpr core::Microseconds subscribers_patience = core::second;

} // namespace

Subscriber::Subscriber(const Definition &definition, const Parameters &parameters)
    : definition(definition), scope(Scope::of_session(definition)), parameters(parameters) {
    // A session that waits for events must not hold up DDL.
    Bound bound = {};
    if (ErrorData *error =
            pg::peek([&] { run_in_scope(definition, scope, [&] { bound = bind(definition, scope, parameters); }); }))
        ReThrowError(error);
    require_complete_scope(definition, bound.unscoped_settings);
    identity = identity_of(definition, scope, parameters, bound);
}

std::optional<Result> Subscriber::find_shared(Snapshot snapshot) const {
    pg::Vector<Result> all = results_with(identity, snapshot);
    return all.empty() ? std::nullopt : std::optional(all[0]);
}

void Subscriber::await_worker() const {
    core::Frontier committed = feed::latest_frontier();
    core::Microseconds deadline = pg::now() + subscribers_patience;
    for (bool is_first = true; pg::now() < deadline; is_first = false) {
        std::optional<Result> result = find_shared();
        if (!result || result->created_by == U64FromFullTransactionId(GetTopFullTransactionIdIfAny()))
            return;
        // What it has failed for may have been mended.
        if (!result->requeries.empty() && !(result->error && is_first) && !is_behind(definition.name, committed))
            return;
        Signal::of_query(definition.name).raise();
        if (!worker.await_round(deadline))
            break;
    }
    if (!worker.is_running())
        ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                errmsg("the live worker is not running, so results stand still"),
                errhint("Check that max_worker_processes has room for it, and look in the server log."));
}

void Subscriber::subscribe(int64 subscription) const {
    PreventCommandIfReadOnly("a new live subscription");
    // Or a drop would leave behind what it cannot see yet.
    LockDatabaseObject(ProcedureRelationId, definition.function, 0, AccessShareLock);
    if (find_function(definition.name) != definition.function)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("live query \"%s\" has just been dropped", definition.name),
                errhint("Try again if it has been created anew."));
    add_subscription(definition, subscription, identity);
    if (find_shared())
        return;

    Result result{.live_query = definition.name, .identity = identity, .scope = scope, .parameters = parameters};
    Rows rows;
    run_in_scope(definition, scope, [&] {
        Bound bound = bind(definition, scope, parameters);
        if (pg::payload(identity_of(definition, scope, parameters, bound)) != pg::payload(identity))
            ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                    errmsg("the policies for live query \"%s\" have just changed", definition.name),
                    errhint("Try again."));
        result.policy_version = bound.policy_version;
        PushActiveSnapshot(GetLatestSnapshot());
        rows = fetch_rows(definition, scope, bound.query);
        PopActiveSnapshot();
        check_rows(definition, scope, rows);
    });
    add_result(result, rows);
    post_notice(definition.name, identity);
    pg::wait_point("live_subscribed");
}

void require_own(const Token &token, const Definition &definition) {
    if (pg::payload(Scope::of_session(definition).digest()) != token.scope)
        refuse_token("It is for another role, or for other values of the scope settings.");
}

} // namespace trickle::live
