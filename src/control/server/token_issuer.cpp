#include "control/server/token_issuer.hpp"

#include "audit/audit.hpp"
#include "control/jwt_module.hpp"
#include "control/server/shared.hpp"
#include "live/subscribers/scope.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"
#include "pg/session/arguments.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "table/refresh/refresh.hpp"

namespace trickle::control {

namespace {

struct Issuer {
    const char *name;
    const char *keys;
    Datum key_descriptions;
    const char *issuer;
    pg::Vector<const char *> audience;
    pg::Vector<Oid> roles;
    Oid anonymous_role;
    TimestampTz created_at;
    Maker maker;

    bool is_in_force() const {
        return std::ranges::all_of(roles, [&](Oid role) { return maker.may_act_as(role); });
    }
};

const pg::Catalog<Issuer> issuers("token_issuer", [](Issuer &row, pg::Columns &column) {
    column("name", row.name);
    column("keys", row.keys);
    column("key_descriptions", row.key_descriptions, JSONBOID);
    column("issuer", row.issuer);
    column.null_if_empty("audience", row.audience);
    column("roles", row.roles);
    column.null_if_empty("anonymous_role", row.anonymous_role);
    column("created_at", row.created_at, TIMESTAMPTZOID);
    column("created_by", row.maker.role);
    column("logins", row.maker.logins);
    column("member", row.maker.member);
});

constexpr const char *option_keys[] = {"keys", "issuer", "audience", "roles", "anonymous_role"};
/// By how many seconds the issuer's clock may differ from ours, as in PostgREST.
constexpr double clock_skew = 30;

template <class Function>
Function from_module(const char *name) {
    return reinterpret_cast<Function>(load_external_function("trickle_http", name, true, nullptr));
}

// Checking a token.

/// Empty unless one of the issuer's keys has signed it.
std::optional<std::string_view> signed_payload(const Issuer &issuer, std::string_view token) {
    static VerifyJwt verify = nullptr;
    verify = verify ? verify : from_module<VerifyJwt>("trickle_http_verify");
    std::string_view keys = pg::to_utf8(issuer.keys), payload;
    return pg::call_core([&] { return verify(keys, token, payload); }) ? std::optional(payload) : std::nullopt;
}

/// Null unless it is a string.
const char *string_claim(const pg::Options &claims, const char *name) {
    return claims.has(name) && *claims.json(name).source == '"' ? claims.string(name) : nullptr;
}

/// In seconds since 1970. It is NaN, which fails every comparison, if the claim is not a number.
double time_claim(const pg::Options &claims, const char *name, double otherwise) {
    if (!claims.has(name))
        return otherwise;
    char *end;
    double time = strtod(claims.json(name).source, &end);
    return *end == '\0' ? time : std::numeric_limits<double>::quiet_NaN();
}

/// With no audience of our own, a token that names any is meant for someone else.
bool is_for_us(const Issuer &issuer, const pg::Options &claims) {
    if (!claims.has("aud") || claims.has_object("aud"))
        return !claims.has("aud") && issuer.audience.empty();
    Datum named = claims.json("aud").jsonb();
    return std::ranges::any_of(issuer.audience, [&](const char *own) {
        return DatumGetBool(DirectFunctionCall2(jsonb_exists, named, CStringGetTextDatum(own)));
    });
}

/// Invalid unless it is listed.
Oid role_for(const Issuer &issuer, const pg::Options &claims) {
    if (!claims.has("role"))
        return issuer.anonymous_role;
    const char *name = string_claim(claims, "role");
    for (Oid role : issuer.roles)
        if (name && pg::is_same_text(name, GetUserNameFromId(role, true)))
            return role;
    return InvalidOid;
}

/// Null if there is nothing against them.
const char *problem_with(const Issuer &issuer, const pg::Options &claims, bool is_poll) {
    double now = static_cast<double>(GetCurrentTimestamp() - time_t_to_timestamptz(0)) / USECS_PER_SEC;
    if (issuer.issuer && !pg::is_same_text(issuer.issuer, string_claim(claims, "iss")))
        return "its \"iss\" is not the token issuer's";
    if (!is_for_us(issuer, claims))
        return "its \"aud\" does not match the token issuer's audience";
    if (!claims.has("exp"))
        return "it has no \"exp\"";
    // The allowance for skew lets a client in. It keeps no stream open.
    if (!(now < time_claim(claims, "exp", 0) + (is_poll ? 0 : clock_skew)))
        return "it has expired";
    if (!(time_claim(claims, "nbf", 0) <= now + clock_skew && time_claim(claims, "iat", 0) <= now + clock_skew))
        return "it is not valid yet";
    if (!issuer.is_in_force())
        return "its token issuer is no longer in force";
    if (!OidIsValid(role_for(issuer, claims)))
        return claims.has("role") ? "its role is not among the token issuer's"
                                  : "it has no \"role\", and the token issuer has no anonymous role";
    return nullptr;
}

Admission admit_payload(const Issuer &issuer, std::string_view payload, bool is_poll) {
    pg::Json text = {};
    pg::Options claims;
    if (payload.find('\0') != std::string_view::npos || pg::attempt_on_data([&] {
            text = {pg::from_utf8(payload)};
            claims = pg::Options(text.jsonb());
        }))
        return {.problem = "its claims are not a JSON object that this database can hold"};
    if (const char *problem = problem_with(issuer, claims, is_poll))
        return {.problem = problem};
    Oid role = role_for(issuer, claims);
    // As PostgREST does, so that auth.role() gives the anonymous role too.
    if (!claims.has("role")) {
        pg::Json addition = pg::Json::object({{"role", pg::Json::string(GetUserNameFromId(role, false))}});
        text = claims.merged_with(pg::Options(addition.jsonb())).json();
    }
    pg::Json settings = pg::Json::object({{live::claims_setting, pg::Json::string(text.source)}});
    return {AccessToken{role, pg::Options(pg::Json::object({{"settings", settings}}).jsonb())}};
}

// Making an issuer.

/// Runs `work` for a statement that may have a secret in it. That keeps its text out of pg_stat_activity from here on,
/// and out of what is logged with an error.
template <class Work>
void hiding_statement(Work work) {
    pgstat_report_activity(STATE_RUNNING, "SELECT trickle.create_token_issuer(<withheld>)");
    ErrorContextCallback hide = {error_context_stack, [](void *) { errhidestmt(true), errhidecontext(true); }, nullptr};
    error_context_stack = &hide;
    work();
    error_context_stack = hide.previous;
}

Datum describe_keys(const char *keys) {
    auto describe = from_module<DescribeKeys>("trickle_http_describe_keys");
    std::string_view text = pg::to_utf8(keys), description;
    pg::call_core([&] { describe(text, description); });
    return pg::Json{pg::from_utf8(description)}.jsonb();
}

Issuer issuer_from(const char *name, const pg::Options &options) {
    if (!options.has("keys"))
        pg::Options::refuse("keys", "Give the keys that the tokens are signed with.");
    Issuer row = {};
    row.name = name;
    row.keys = options.json("keys").source;
    row.key_descriptions = describe_keys(row.keys);
    row.issuer = options.string("issuer");
    const char *audience = string_claim(options, "audience");
    row.audience = audience ? pg::Vector<const char *>{audience} : options.strings("audience");
    for (const char *role : options.strings("roles"))
        row.roles.intern(get_role_oid(role, false));
    for (Oid role : row.roles)
        Maker::require_right_to(role, "a token issuer");
    if (row.roles.empty())
        pg::Options::refuse("roles", "List the roles that a token may name, as in [\"authenticated\"].");
    if (const char *role = options.string("anonymous_role")) {
        row.anonymous_role = get_role_oid(role, false);
        if (!row.roles.contains(row.anonymous_role))
            pg::Options::refuse("anonymous_role", "List it in \"roles\" too.");
    }
    row.created_at = GetCurrentTimestamp();
    row.maker = Maker::of_session();
    return row;
}

/// Nobody else can make, replace or drop it until the transaction ends.
std::optional<Issuer> lock_issuer(const char *name) {
    pg::lock_name(issuers.oid(), name);
    return issuers.find({name});
}

/// An issuer here bears on other databases, whose users' URLs must then name theirs.
void require_right_to_issue() {
    if (!DatumGetBool(DirectFunctionCall2(has_database_privilege_id, MyDatabaseId, CStringGetTextDatum("CREATE"))))
        pg::require_admin_role(pg::AdminRole::Admin, "make a token issuer without CREATE on the database");
}

void require_control(const Issuer &row, const char *action) {
    if (!has_privs_of_role(GetUserId(), row.maker.role))
        pg::require_admin_role(pg::AdminRole::Admin, action);
}

/// For the audit log, which must not have the keys.
pg::Json details_of(const Issuer &row, bool replaces) {
    pg::Vector<const char *> roles;
    for (Oid role : row.roles)
        roles.push_back(GetUserNameFromId(role, false));
    return pg::Json::object({{"keys", {pg::json_text(row.key_descriptions)}},
                             {"issuer", pg::Json::string(row.issuer)},
                             {"audience", pg::string_array(row.audience)},
                             {"roles", pg::string_array(roles)},
                             {"anonymous_role", pg::Json::string(GetUserNameFromId(row.anonymous_role, true))},
                             {"replaced", pg::Json::boolean(replaces)}});
}

} // namespace

Admission admit_jwt(std::string_view token, bool is_poll) {
    pg::Vector<Issuer> all = issuers.select({});
    std::ranges::sort(all, {}, &Issuer::created_at);
    const char *problem = nullptr;
    for (const Issuer &issuer : all)
        if (std::optional<std::string_view> payload = signed_payload(issuer, token)) {
            Admission admission = admit_payload(issuer, *payload, is_poll);
            if (admission.token)
                return admission;
            problem = problem ? problem : admission.problem;
        }
    return {.problem = problem ? problem : "no token issuer has the key that signed it"};
}

bool has_token_issuers() {
    return issuers.has({});
}

TRICKLE_SQL_FUNCTION(trickle_create_token_issuer) {
    enum { name, options, if_not_exists, or_replace };
    hiding_statement([&] {
        table::require_writable("create_token_issuer()");
        require_right_to_issue();
        pg::Arguments arguments(fcinfo);
        pg::IfTaken if_taken = arguments.if_taken(if_not_exists, or_replace);
        Issuer row = issuer_from(arguments.new_name(name), arguments.options(options, option_keys));
        std::optional<Issuer> old = lock_issuer(row.name);
        if (old && if_taken != pg::IfTaken::Replace)
            return pg::report_taken("token issuer", row.name, if_taken == pg::IfTaken::Skip);
        if (old) {
            require_control(*old, "replace another role's token issuer");
            row.created_at = old->created_at;
        }
        issuers.put(row);
        audit::record({GetUserId(), "create_token_issuer", row.name, "DONE", details_of(row, old.has_value())});
        enlist_database();
        list_as_issuing_at_commit();
    });
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_token_issuer) {
    enum { name, if_exists };
    table::require_writable("drop_token_issuer()");
    pg::Arguments arguments(fcinfo);
    if (std::optional<Issuer> row = lock_issuer(arguments.string(name))) {
        require_control(*row, "drop another role's token issuer");
        issuers.remove({row->name});
        audit::record(fcinfo);
        worker::survey_at_commit();
    } else {
        pg::report_missing("token issuer", arguments.string(name), arguments.flag(if_exists));
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_is_issuer_in_force) {
    std::optional<Issuer> row = issuers.find({pg::Arguments(fcinfo).string(0)});
    PG_RETURN_BOOL(row && row->is_in_force());
}

} // namespace trickle::control
