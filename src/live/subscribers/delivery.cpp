#include "live/subscribers/delivery.hpp"

#include "live/worker/capture.hpp"
#include "live/subscribers/subscription.hpp"

namespace trickle::live {

namespace {

/// By core::Edit::Kind.
constexpr const char *event_names[] = {"REMOVE", "REORDER", "ADD", "UPDATE"};

std::string_view json_array_of(const Rows &rows) {
    StringInfo array = makeStringInfo();
    appendStringInfoChar(array, '[');
    for (const Row &row : rows) {
        pg::append(array, array->len > 1 ? "," : "");
        pg::append(array, row.data);
    }
    appendStringInfoChar(array, ']');
    return {array->data, static_cast<std::size_t>(array->len)};
}

/// False if the result does not have all that follows the token's place.
bool replay(const Result &result, Snapshot snapshot, const TokenSigner &signer, Token &token,
            pg::Vector<Delivery> &events) {
    Place &place = token.place;
    if (place.result != result.id)
        return false;
    while (place.version != result.head || place.events > 0) {
        std::optional<Diff> diff = find_diff(result.id, place.version, snapshot);
        if (!diff || (place.events > 0 && diff->to_version != place.next_version))
            return false;
        for (const Event &event : diff->events.span().subspan(place.events)) {
            CHECK_FOR_INTERRUPTS();
            bool is_last = &event == &diff->events.back();
            place = is_last ? Place{result.id, diff->to_version}
                            : Place{result.id, place.version, diff->to_version, place.events + 1};
            events.push_back({++token.sequence, event_names[static_cast<int>(event.kind)], event.key, event.index,
                              event.data, is_last, signer.write(token), is_last ? diff->frontier : std::nullopt});
        }
    }
    return true;
}

[[noreturn]] void raise_failure(const Result &result) {
    ereport(ERROR, errcode(result.error_code),
            errmsg("could not requery live query \"%s\": %s", result.live_query, result.error),
            errhint("Keep the resume token. It works again once the query does."));
    pg_unreachable();
}

} // namespace

Delivery whole_result(const Rows &rows, const TokenSigner &signer, Token token, bool has_lapsed) {
    const char *event = token.sequence++ == 0 && !has_lapsed ? "INITIAL" : "RESET";
    return {token.sequence, event, {}, {}, json_array_of(rows), true, signer.write(token)};
}

const char *snapshot_text(const core::Frontier &frontier) {
    StringInfo text = makeStringInfo();
    appendStringInfo(text, UINT64_FORMAT ":" UINT64_FORMAT ":",
                     frontier.running.empty() ? frontier.xmax : frontier.running[0], frontier.xmax);
    for (core::Xid xid : frontier.running)
        appendStringInfo(text, "%s" UINT64_FORMAT, xid == frontier.running[0] ? "" : ",", xid);
    return text->data;
}

std::optional<Deliveries> deliver(const Subscriber &subscriber, const TokenSigner &signer, Token token, bool may_renew,
                                  const core::Frontier &wanted) {
    bool has_lapsed = token.expires_at < GetCurrentTimestamp();
    token.expires_at = GetCurrentTimestamp() + subscriber.definition.token_ttl;
    if (!keep_alive(subscriber.definition, token.subscription, subscriber.identity)) {
        if (!may_renew)
            return std::nullopt;
        has_lapsed = true;
        if (!subscriber.subscribe(token.subscription))
            return Deliveries();
    }

    do {
        CHECK_FOR_INTERRUPTS();
        Deliveries found;
        if (std::optional<Result> result = subscriber.find_shared())
            found = {{}, result->id, Signal::of_result(result->id).read()};
        // Before the rows are read, which are then at least as far.
        std::optional<State> state = find_state(subscriber.definition.name);
        std::optional<core::Frontier> stored = state ? stored_through(*state, wanted) : std::nullopt;
        found.task = task_of(state.value_or(State{}));
        Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
        std::optional<Result> result = find_result(found.result, snapshot);
        if (result && (has_lapsed || !replay(*result, snapshot, signer, token, found.events)) && !result->error) {
            token.place = {result->id, result->head};
            found.events = {whole_result(rows_of(result->id, snapshot), signer, token, has_lapsed)};
        }
        UnregisterSnapshot(snapshot);
        if (result && result->error && (found.events.empty() || result->error_code == ERRCODE_INSUFFICIENT_PRIVILEGE))
            raise_failure(*result);
        if (!result)
            continue;
        found.since = found.through = result->frontier;
        if (stored && result->frontier && !result->requeries.empty() && !result->error &&
            stored->sees_all_of(*result->frontier))
            found.through = stored;
        if (!found.events.empty())
            found.events.back().snapshot = found.through;
        return found;
    } while (subscriber.subscribe(token.subscription));
    return Deliveries();
}

} // namespace trickle::live
