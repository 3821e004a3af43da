// The task that answers one of the HTTP server's jobs. It keeps nothing from one call to the next.
#include "control/server/routes.hpp"
#include "audit/audit.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"
#include "pg/session/roles.hpp"
#include "pg/session/settings.hpp"
#include "pg/values/json.hpp"
#include "table/refresh/compiled.hpp"
#include "control/server/shared.hpp"
#include "control/http_module.hpp"
#include "control/server/follower.hpp"
#include "control/server/subscription.hpp"
#include "control/server/token_issuer.hpp"
#include "pg/session/identity.hpp"

namespace trickle::control {

namespace {

using HttpCall = Call<std::string_view>;

/// After either, the rest of a job's calls are left for another.
constexpr core::Microseconds answer_time = 100 * core::millisecond;
constexpr std::size_t answer_size = std::size_t{1024} * 1024;
constexpr int read_timeout_milliseconds = 20'000, action_timeout_milliseconds = 3'600'000;

int status_for(int code) {
    switch (code) {
    case ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION:
        return 401;
    case ERRCODE_INSUFFICIENT_PRIVILEGE:
        return 403;
    case ERRCODE_UNDEFINED_OBJECT:
    case ERRCODE_UNDEFINED_TABLE:
        return 404;
    case pg::invalid_resume_token:
        return 400;
    case pg::live_quota_exceeded:
        return 429;
    case pg::requery_timed_out:
    case ERRCODE_LOCK_NOT_AVAILABLE:
        return 503;
    default:
        break;
    }
    switch (ERRCODE_TO_CATEGORY(code)) {
    case ERRCODE_DATA_EXCEPTION:
    case ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION:
    case ERRCODE_PROGRAM_LIMIT_EXCEEDED:
        return 400;
    case ERRCODE_TRANSACTION_ROLLBACK:
    case ERRCODE_OPERATOR_INTERVENTION:
    case ERRCODE_INSUFFICIENT_RESOURCES:
        return 503;
    case ERRCODE_INTERNAL_ERROR:
    case ERRCODE_SYSTEM_ERROR:
        return 500;
    default:
        return 409;
    }
}

/// What a client has sent, in a form that any database can store.
const char *printable(std::string_view text) {
    constexpr std::size_t max_size = 200;
    StringInfo shown = makeStringInfo();
    for (unsigned char c : text.substr(0, max_size))
        if (c >= ' ' && c <= '~')
            appendStringInfoChar(shown, static_cast<char>(c));
        else
            appendStringInfo(shown, "%%%02X", c);
    return shown->data;
}

/// The message is left out, since it can quote data.
void record_refusal(const HttpCall &call, int status, const ErrorData *error) {
    bool is_action = call.method == "POST" && error;
    pg::Json details =
        pg::Json::object({{"status", pg::Json::number(status)},
                          {"sqlstate", pg::Json::string(error ? unpack_sql_state(error->sqlerrcode) : nullptr)},
                          {"request", pg::Json::string(is_action ? printable(call.argument) : nullptr)},
                          {"unrecorded_before", pg::Json::number(call.unrecorded)}});
    pg::try_transaction([&] {
        if (!pg::hold_extension())
            return;
        std::optional<AccessToken> token = find_access_token(call.access_token, call.is_poll != 0).token;
        audit::record({token ? token->role : InvalidOid, printable(call.method), printable(call.path),
                       status < 500 ? "REFUSED" : "FAILED", details});
    });
}

Response respond(const HttpCall &call, bool &is_admitted, Blame &blame) {
    Admission admission = pg::hold_extension() ? find_access_token(call.access_token, call.is_poll != 0) : Admission{};
    const std::optional<AccessToken> &token = admission.token;
    if (admission.problem)
        ereport(ERROR, errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
                errmsg("the JWT is refused: %s", admission.problem),
                errhint("Get a new token. The view trickle.token_issuers shows which are accepted."));
    if (!token)
        ereport(ERROR, errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
                errmsg("the access token is unknown, expired or revoked"),
                errhint("Get one from trickle.create_access_token()."));
    is_admitted = true;
    enlist_database();
    pg::become(token->role);
    Request request{pg::from_utf8(call.path), pg::from_utf8(call.argument), call.place, call.is_poll != 0, *token};
    // The calls behind this one may be for other tables, and it is made again soon.
    if (call.path.starts_with(live_path))
        pg::set_for_transaction("lock_timeout", "5ms");
    Response response = {};
    pg::with_timeout(call.method == "POST" ? action_timeout_milliseconds : read_timeout_milliseconds, [&] {
        response = call.method == subscribe_method    ? serve_subscription(request, blame)
                   : call.path.starts_with(live_path) ? stream_events(request, blame)
                                                      : route(request);
    });
    response.body = pg::to_utf8(response.body);
    return response;
}

Response answer(const HttpCall &call) {
    audit::http_client = printable(call.client);
    if (call.refusal != 0)
        return record_refusal(call, static_cast<int>(call.refusal), nullptr), Response{call.refusal};
    // It needs no access token, which may have expired. If it fails, the subscription ends at its idle timeout.
    if (call.method == leave_method) {
        pg::try_transaction([&] {
            if (pg::hold_extension())
                release_subscriptions(call.place, call.argument == subscribe_method);
        });
        return {200};
    }
    MemoryContext context = CurrentMemoryContext;
    Response response = {};
    bool is_admitted = false;
    Blame blame;
    pgstat_report_activity(STATE_RUNNING, psprintf("%s %s", printable(call.method), printable(call.path)));
    ErrorData *error = pg::try_transaction([&] {
        table::free_evicted_plans();
        response = pg::in_context(context, [&] { return respond(call, is_admitted, blame); });
    });
    pg::become(InvalidOid);
    QueryCancelPending = false;
    if (error == nullptr)
        return response;
    if (is_admitted && error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE && call.path.starts_with(live_path))
        return {503, event_stream_type};

    int status = status_for(error->sqlerrcode);
    if (status == 500)
        ereport(WARNING, errcode(error->sqlerrcode), errmsg("could not answer an HTTP request: %s", error->message));
    if (call.unrecorded >= 0 && !(call.is_poll && status == 503))
        record_refusal(call, status, error);
    response = {status, json_type,
                pg::Json::object({{"sqlstate", pg::Json::string(unpack_sql_state(error->sqlerrcode))},
                                  {"message", pg::Json::string(error->message)},
                                  {"hint", pg::Json::string(error->hint)},
                                  {"is_transient", pg::Json::boolean(status == 429 || status >= 500 ||
                                                                     (blame.is_transient && status != 403))},
                                  {"query", pg::Json::number(blame.query)}})
                    .source};
    pg::try_transaction([&] { response.body = pg::in_context(context, [&] { return pg::to_utf8(response.body); }); });
    return response;
}

std::string_view answer_all(std::string_view job) {
    pg::Packer replies;
    MemoryContext scratch = pg::make_context("trickle http call");
    core::Microseconds end = pg::now() + answer_time;
    pg::Unpacker in(job);
    bool is_departure = false;
    do {
        HttpCall call = {};
        call.each_field([&](auto &field) {
            if constexpr (std::is_same_v<decltype(field), int64_t &>)
                field = in.number();
            else
                field = in.bytes();
        });
        pg::in_context(scratch, [&] { return answer(call); }).each_field([&](auto field) { replies << field; });
        MemoryContextReset(scratch);
        // A departure is not asked about again.
        is_departure = call.method == leave_method;
    } while (!in.at_end() && (is_departure || (pg::now() < end && replies.bytes().size() < answer_size)));
    audit::http_client = nullptr;
    return replies.bytes();
}

void survey_tokens() {
    bool is_usable = pg::hold_extension(), has_issuers = is_usable && has_token_issuers();
    if (has_issuers || (is_usable && has_access_tokens()))
        enlist_database();
    list_as_issuing(has_issuers);
}

} // namespace

const worker::Kind answering = {
    .name = "request",
    .run = [](const worker::Run &run) { return worker::Round{.answer = answer_all(run.request)}; },
    .survey = survey_tokens,
    .supervise = follow_issuing_databases,
    .lock_timeout = "5s"};

} // namespace trickle::control
