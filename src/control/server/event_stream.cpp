// A live query as server-sent events. Each call gives what there is now, and the module calls again when there is more.
#include "control/server/routes.hpp"
#include "feed/source.hpp"
#include "live/subscribers/delivery.hpp"
#include "live/worker/signals.hpp"
#include "pg/session/settings.hpp"
#include "pg/values/json.hpp"

namespace trickle::control {

namespace {

[[noreturn]] void refuse_outside_scope(const char *what) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("the access token is not for %s", what),
            errhint("Ask for what its scope names."));
    pg_unreachable();
}

/// Until the transaction ends.
void take_on_settings(const live::Definition &definition, const pg::Options &scope) {
    pg::Options settings = scope.object("settings");
    for (const char *name : settings.keys())
        if (pg::is_custom_setting(name) || definition.has_scope_setting(name))
            pg::set_for_transaction(name, settings.text(name));
}

bool are_same(const live::Parameters &a, const live::Parameters &b) {
    return std::ranges::equal(a, b, pg::is_same_text);
}

/// The resume token to go on from, which is for what the access token pins and the URL asks for.
live::Token starting_point(const Request &request, const live::Definition &definition,
                           const live::TokenSigner &signer) {
    std::optional<live::Token> resumed =
        *request.last_event_id ? std::optional(signer.read(request.last_event_id)) : std::nullopt;
    if (resumed && strcmp(resumed->live_query, definition.name) != 0)
        live::refuse_token("It is for another live query.");
    if (resumed)
        live::require_own(*resumed, definition);
    // The module has got this token from us.
    if (resumed && request.is_poll)
        return *resumed;

    const pg::Options &scope = request.token.scope;
    pg::Json asked{*request.argument ? request.argument : "[]"},
        allowed = scope.has("parameters") ? scope.json("parameters") : asked;
    auto values = [&](pg::Json array) { return live::parameters_for(definition, array.jsonb()); };
    if (*request.argument && !are_same(values(asked), values(allowed)))
        refuse_outside_scope("these parameters");
    if (resumed && (*request.argument || scope.has("parameters")) && !are_same(resumed->parameters, values(allowed)))
        live::refuse_token("It is for other parameters.");
    return resumed ? *resumed : live::new_subscription(definition.name, allowed.jsonb());
}

void append_event(StringInfo out, const live::Delivery &event) {
    appendStringInfo(out,
                     "id: %s\nevent: %s\ndata: {\"sequence\":" INT64_FORMAT
                     ",\"event\":\"%s\",\"is_last\":%s,\"row_index\":%s,\"key\":",
                     TextDatumGetCString(event.resume_token), event.event, event.sequence, event.event,
                     event.is_last ? "true" : "false", event.row_index ? psprintf("%d", *event.row_index) : "null");
    // Our JSON has no line breaks, which would end the field.
    for (std::string_view part :
         {event.key.data() ? event.key : "null", std::string_view(",\"data\":"), event.data, std::string_view("}\n\n")})
        pg::append(out, part);
}

} // namespace

Response follow_live_query(const Request &request) {
    const char *name = request.path + live_path.size();
    if (const char *pinned = request.token.scope.string("live_query"); pinned && strcmp(pinned, name) != 0)
        refuse_outside_scope("this live query");
    live::Definition definition = live::get_definition(name);
    take_on_settings(definition, request.token.scope);
    live::TokenSigner signer;
    live::Token token = starting_point(request, definition, signer);
    live::Subscriber subscriber(definition, token.parameters);
    std::optional<live::Deliveries> found;
    if (subscriber.await_worker(feed::latest_frontier(), request.is_poll))
        found = live::deliver(subscriber, signer, token, true);
    if (!found || found->result == 0)
        ereport(ERROR, errcode(ERRCODE_CANNOT_CONNECT_NOW),
                errmsg("live query \"%s\" is catching up with a change in who may see what", name),
                errhint("Try again."));

    StringInfo events = makeStringInfo();
    for (const live::Delivery &event : found->events)
        append_event(events, event);
    return {200,
            event_stream_type,
            {events->data, static_cast<std::size_t>(events->len)},
            found->events.empty() ? request.last_event_id : pg::payload(found->events.back().resume_token),
            live::Signal::of_result(found->result).number(),
            found->signal};
}

} // namespace trickle::control
