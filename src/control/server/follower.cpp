#include "control/server/follower.hpp"

#include "feed/source.hpp"
#include "pg/session/settings.hpp"
#include "pg/values/json.hpp"
#include "core/hash.hpp"

namespace trickle::control {

namespace {

[[noreturn]] void refuse_outside_scope(const char *what) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("the access token is not for %s", what),
            errhint("Ask for what its scope names."));
    pg_unreachable();
}

/// Until the transaction ends. A policy that was written for PostgREST may ask for the setting `role`.
void take_on_settings(const live::Definition &definition, const pg::Options &scope) {
    pg::set_for_transaction("role", GetUserNameFromId(GetUserId(), false));
    pg::Options settings = scope.object("settings");
    for (const char *name : settings.keys())
        if (pg::is_custom_setting(name) || definition.has_scope_setting(name))
            pg::set_for_transaction(name, settings.text(name));
}

bool are_same(const live::Parameters &a, const live::Parameters &b) {
    return std::ranges::equal(a, b, pg::is_same_text);
}

} // namespace

Follower Follower::admit(const Request &request, const char *name, const char *parameters,
                         std::string_view resume_token, const live::TokenSigner &signer, Blame &blame) {
    const pg::Options &scope = request.token.scope;
    blame.is_transient = false;
    std::optional<live::Token> resumed = resume_token.empty() ? std::nullopt : std::optional(signer.read(resume_token));
    name = name ? name : resumed.value_or(live::Token{""}).live_query;
    if (const char *pinned = scope.string("live_query"); pinned && strcmp(pinned, name) != 0)
        refuse_outside_scope("this live query");
    live::Definition definition = live::get_definition(name);
    take_on_settings(definition, scope);
    if (resumed && strcmp(resumed->live_query, definition.name) != 0)
        live::refuse_token("It is for another live query.");
    if (resumed)
        live::require_own(*resumed, definition);

    pg::Json asked{*parameters ? parameters : "[]"},
        allowed = scope.has("parameters") ? scope.json("parameters") : asked;
    // A poll has got its token from us.
    if (!resumed || (!request.is_poll && (*parameters || scope.has("parameters")))) {
        live::Parameters values = live::parameters_for(definition, allowed.jsonb());
        if (*parameters && !are_same(live::parameters_for(definition, asked.jsonb()), values))
            refuse_outside_scope("these parameters");
        if (resumed && !are_same(resumed->parameters, values))
            live::refuse_token("It is for other parameters.");
        // That checks a LIMIT which is a parameter.
        live::Subscriber(definition, values);
    }
    blame.is_transient = true;
    live::Token token = resumed ? *resumed : live::new_subscription(definition.name, allowed.jsonb());
    return {live::Subscriber(definition, token.parameters), token};
}

live::Deliveries Follower::deliver(const Request &request, const live::TokenSigner &signer,
                                   const core::Frontier &wanted) const {
    // Other streams' polls wait behind this one.
    core::Microseconds patience = request.is_poll ? 10 * core::millisecond : core::second;
    std::optional<live::Deliveries> found;
    if (subscriber.await_worker(wanted, request.is_poll, patience))
        found = live::deliver(subscriber, signer, token, true, wanted);
    if (!found || found->result == 0)
        ereport(
            ERROR, errcode(ERRCODE_CANNOT_CONNECT_NOW),
            errmsg("live query \"%s\" is catching up with a change in who may see what", subscriber.definition.name),
            errhint("Try again."));
    return found.value_or(live::Deliveries());
}

void append_event(StringInfo out, const live::Delivery &event) {
    appendStringInfo(out,
                     R"({"sequence":)" INT64_FORMAT R"(,"event":"%s","is_last":%s,"row_index":%s,"snapshot":%s,"key":)",
                     event.sequence, event.event, event.is_last ? "true" : "false",
                     event.row_index ? psprintf("%d", *event.row_index) : "null",
                     pg::Json::string(event.snapshot ? live::snapshot_text(*event.snapshot) : nullptr).source);
    for (std::string_view part :
         {event.key.data() ? event.key : "null", std::string_view(",\"data\":"), event.data, std::string_view("}")})
        pg::append(out, part);
}

void append_watch(StringInfo out, const live::Deliveries &found) {
    pg::append(out, core::bytes_of(Watch{live::Signal::of_result(found.result).number(), found.signal}));
}

Response stream_events(const Request &request, Blame &blame) {
    live::TokenSigner signer;
    Follower follower =
        Follower::admit(request, request.path + live_path.size(), request.argument, request.place, signer, blame);
    live::Deliveries found = follower.deliver(request, signer, feed::latest_frontier());
    StringInfo events = makeStringInfo(), watch = makeStringInfo();
    for (const live::Delivery &event : found.events) {
        appendStringInfo(events, "id: %s\nevent: %s\ndata: ", TextDatumGetCString(event.resume_token), event.event);
        append_event(events, event);
        pg::append(events, "\n\n");
    }
    append_watch(watch, found);
    return {200,
            event_stream_type,
            {events->data, static_cast<std::size_t>(events->len)},
            found.events.empty() ? request.place : pg::payload(found.events.back().resume_token),
            {watch->data, static_cast<std::size_t>(watch->len)}};
}

} // namespace trickle::control
