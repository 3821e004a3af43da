// The SQL functions of subscribers.
#include "live/delivery.hpp"
#include "live/signals.hpp"
#include "live/subscription.hpp"
#include "pg/process.hpp"
#include "relay/arguments.hpp"
#include "table/refresh.hpp"

namespace trickle::live {

namespace {

/// How soon a call that waits notices a revoke or another policy.
constexpr core::Microseconds recheck_period = 500 * core::millisecond;

pg::NullableValue jsonb_or_null(std::string_view json) {
    return json.data() ? pg::NullableValue(pg::Json{pnstrdup(json.data(), json.size())}.jsonb()) : std::nullopt;
}

void await_signal(const Deliveries &last, core::Microseconds deadline) {
    for (uint64 news = worker.news_count();
         Signal::of_result(last.result).read() == last.signal && pg::now() < deadline; news = worker.news_count())
        worker.await_news(news, deadline);
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_live_subscribe) {
    enum { name, parameters };
    require_worker();
    table::require_writable("live_subscribe()");
    pg::Arguments arguments(fcinfo);
    Definition definition = get_definition(arguments.string(name));
    require_grant(definition);
    Parameters values;
    run_in_scope(definition, Scope::of_session(definition),
                 [&] { values = read_parameters(definition, arguments.get(parameters)); });
    Subscriber subscriber(definition, values);
    Token token{definition.name, values, pg::payload(subscriber.scope.digest()), new_id()};
    subscriber.subscribe(token.subscription);
    token.expires_at = GetCurrentTimestamp() + definition.token_ttl;
    return TokenSigner().write(token);
}

TRICKLE_SQL_FUNCTION(trickle_live_events) {
    enum { resume_token, wait };
    require_worker();
    relay::Arguments arguments(fcinfo);
    core::Microseconds deadline = pg::unix_time(arguments.deadline(wait));
    InitMaterializedSRF(fcinfo, 0);
    MemoryContext scratch = pg::make_context("trickle live events"), outer = MemoryContextSwitchTo(scratch);
    for (bool is_first = true;; is_first = false, MemoryContextReset(scratch)) {
        AcceptInvalidationMessages();
        TokenSigner signer;
        Token token = signer.read(pg::payload(arguments.get(resume_token)));
        Definition definition = get_definition(token.live_query);
        require_own(token, definition);
        Subscriber subscriber(definition, token.parameters);
        if (is_first)
            subscriber.await_worker();
        Deliveries found = deliver(subscriber, signer, token);
        for (const Delivery &each : found.events)
            pg::return_row(fcinfo,
                           {Int64GetDatum(each.sequence), CStringGetTextDatum(each.event), jsonb_or_null(each.key),
                            each.row_index, jsonb_or_null(each.data), BoolGetDatum(each.is_last), each.resume_token});
        if (!found.events.empty() || pg::now() >= deadline)
            break;
        await_signal(found, std::min(deadline, pg::now() + recheck_period));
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
