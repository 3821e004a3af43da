// The SQL functions of subscribers.
#include "feed/source.hpp"
#include "live/subscribers/delivery.hpp"
#include "live/worker/signals.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/session/process.hpp"
#include "pg/session/arguments.hpp"
#include "table/refresh/refresh.hpp"

namespace trickle::live {

namespace {

/// How soon a call that waits notices a revoke or another policy.
constexpr core::Microseconds recheck_period = 500 * core::millisecond;
constexpr core::Microseconds unready_pause = 10 * core::millisecond;

pg::NullableValue jsonb_or_null(std::string_view json) {
    return json.data() ? pg::NullableValue(pg::Json{pnstrdup(json.data(), json.size())}.jsonb()) : std::nullopt;
}

void return_event(FunctionCallInfo fcinfo, const Delivery &event) {
    pg::NullableValue snapshot;
    if (event.snapshot)
        snapshot = DirectFunctionCall1(pg_snapshot_in, CStringGetDatum(snapshot_text(*event.snapshot)));
    pg::return_row(fcinfo, {Int64GetDatum(event.sequence), CStringGetTextDatum(event.event), jsonb_or_null(event.key),
                            event.row_index, jsonb_or_null(event.data), BoolGetDatum(event.is_last), event.resume_token,
                            snapshot});
}

void await_signal(const Deliveries &last, core::Microseconds deadline) {
    for (uint64 news = last.task.status().news_count;
         Signal::of_result(last.result).read() == last.signal && pg::now() < deadline;
         news = last.task.status().news_count)
        last.task.await_news(news, deadline);
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_live_subscribe) {
    enum { name, parameters };
    require_worker();
    table::require_writable("live_subscribe()");
    pg::Arguments arguments(fcinfo);
    return TokenSigner().write(new_subscription(arguments.string(name), arguments.get(parameters)));
}

TRICKLE_SQL_FUNCTION(trickle_live_events) {
    enum { resume_token, wait, with_progress };
    require_worker();
    pg::Arguments arguments(fcinfo);
    core::Microseconds deadline = pg::unix_time(arguments.deadline(wait));
    InitMaterializedSRF(fcinfo, 0);
    core::Frontier committed = feed::latest_frontier();
    MemoryContext scratch = pg::make_context("trickle live events"), outer = MemoryContextSwitchTo(scratch);
    for (bool is_first = true;; MemoryContextReset(scratch)) {
        CHECK_FOR_INTERRUPTS();
        AcceptInvalidationMessages();
        TokenSigner signer;
        Token token = signer.read(pg::payload(arguments.get(resume_token)));
        Definition definition = get_definition(token.live_query);
        require_own(token, definition);
        Subscriber subscriber(definition, token.parameters);
        std::optional<Deliveries> found;
        if (subscriber.await_worker(is_first ? committed : feed::latest_frontier(), !is_first)) {
            // One that ends during the wait has been ended on purpose.
            found = deliver(subscriber, signer, token, is_first, committed);
        } else if (pg::now() < deadline) {
            pg_usleep(unready_pause);
            continue;
        }
        if (found && found->result == 0)
            continue;
        if (!found || !found->events.empty() || pg::now() >= deadline) {
            Deliveries last = found.value_or(Deliveries());
            Delivery progress = last.events.empty()
                                    ? Delivery{.sequence = token.sequence, .resume_token = arguments.get(resume_token)}
                                    : last.events.back();
            for (const Delivery &event : last.events)
                return_event(fcinfo, event);
            if (bool is_current = last.through && last.through->sees_all_of(committed); arguments.flag(with_progress))
                return_event(fcinfo, {progress.sequence,
                                      is_current ? "CURRENT" : "BEHIND",
                                      {},
                                      {},
                                      {},
                                      true,
                                      progress.resume_token,
                                      last.through});
            break;
        }
        await_signal(*found, std::min(deadline, pg::now() + recheck_period));
        is_first = false;
    }
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(scratch);
    return 0;
}

/// It takes no grant, so that a role which has lost its own can still free its quota.
TRICKLE_SQL_FUNCTION(trickle_live_unsubscribe) {
    table::require_writable("live_unsubscribe()");
    Token token = TokenSigner().read(pg::payload(pg::Arguments(fcinfo).get(0)));
    if (Oid function = find_function(token.live_query); OidIsValid(function)) {
        require_own(token, definition_in(function));
        end_subscription(token.subscription);
    }
    PG_RETURN_VOID();
}

} // namespace trickle::live
