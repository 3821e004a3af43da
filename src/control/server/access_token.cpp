#include "control/server/access_token.hpp"

#include "control/http_module.hpp"
#include "control/server/shared.hpp"
#include "control/server/token_issuer.hpp"
#include "live/definition/definition.hpp"
#include "audit/audit.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/session/arguments.hpp"
#include "table/refresh/refresh.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_authid.h"
}

namespace trickle::control {

namespace {

struct StoredToken {
    Datum digest;
    Oid role;
    TimestampTz created_at;
    TimestampTz expires_at;
    pg::Options scope;
    int32 format_version;
    Maker maker;
    ItemPointerData place = {};
};

const pg::Catalog<StoredToken> access_tokens("access_token", [](StoredToken &row, pg::Columns &column) {
    column("digest", row.digest, BYTEAOID);
    column("role_id", row.role);
    column("created_by", row.maker.role);
    column("created_at", row.created_at, TIMESTAMPTZOID);
    column("expires_at", row.expires_at, TIMESTAMPTZOID);
    column("scope", row.scope);
    column("format_version", row.format_version);
    column("logins", row.maker.logins);
    column("member", row.maker.member);
    column.place(row.place);
});
const auto access_tokens_by_expiry = access_tokens.by("access_token_by_expiry");
constexpr int token_format_version = 1;

constexpr const char *scope_keys[] = {"live_query", "parameters", "settings"};
/// Of the digest, which give the token's id.
constexpr std::size_t token_id_bytes = 12;

const char *hex_of(std::string_view bytes) {
    char *digits = pg::make_array<char>(2 * bytes.size() + 1);
    hex_encode(bytes.data(), bytes.size(), digits);
    return digits;
}

const char *id_of(Datum digest) {
    return hex_of(pg::payload(digest).substr(0, token_id_bytes));
}

bool has_expired(const StoredToken &row) {
    return row.expires_at <= GetCurrentTimestamp();
}

bool can_log_in(Oid role) {
    HeapTuple tuple = SearchSysCacheCopy1(AUTHOID, ObjectIdGetDatum(role));
    if (tuple == nullptr)
        return false;
    const auto &form = pg::form_of<FormData_pg_authid>(tuple);
    return form.rolcanlogin && (form.rolconnlimit != 0 || form.rolsuper);
}

bool is_login_valid(Oid role) {
    if (!can_log_in(role))
        return false;
    bool is_endless;
    Datum end = SysCacheGetAttr(AUTHOID, SearchSysCacheCopy1(AUTHOID, ObjectIdGetDatum(role)),
                                Anum_pg_authid_rolvaliduntil, &is_endless);
    return is_endless || DatumGetTimestampTz(end) > GetCurrentTimestamp();
}

/// A role that the session has only become need have no login. Raises if the session has outlasted one of them.
pg::Vector<Oid> session_logins() {
    pg::Vector<Oid> logins = {GetAuthenticatedUserId()};
    for (Oid role : {GetSessionUserId(), GetUserId()})
        if (can_log_in(role))
            logins.intern(role);
    for (Oid role : logins)
        if (!is_login_valid(role))
            ereport(ERROR, errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
                    errmsg("the login of role \"%s\" has expired or been taken away", GetUserNameFromId(role, false)),
                    errhint("Tokens and their issuers last no longer than their maker's login. Renew that first."));
    return logins;
}

/// So that a slip shows here, and not in a browser.
void check_scope(const pg::Options &scope) {
    // Null would otherwise pin nothing, which is how an unset variable would give a browser its choice.
    for (const char *key : scope.keys())
        if (!scope.has(key))
            pg::Options::refuse(key, "Give a value, or leave the key out.");
    if (scope.has("parameters") && (!scope.has("live_query") || *scope.json("parameters").source != '['))
        pg::Options::refuse("parameters", "Give an array, and name the live query too.");
    if (scope.has("settings") && !scope.has_object("settings"))
        pg::Options::refuse("settings", "Give an object, as in {\"app.tenant\": \"acme\"}.");
    pg::Options settings = scope.object("settings");
    std::optional<live::Definition> query;
    if (const char *name = scope.string("live_query"))
        query = live::get_definition(name);
    for (const char *name : settings.keys())
        if (!settings.has(name) || (query && !query->has_scope_setting(name)))
            pg::Options::refuse(
                "settings", psprintf("Setting \"%s\" is null, or is not among the live query's scope_settings.", name));
}

/// Each new token clears away more than one, so they never pile up.
void remove_some_expired() {
    for (int i = 0; i < 4; i++)
        if (std::optional<StoredToken> oldest = access_tokens_by_expiry.at_least({DT_NOBEGIN});
            oldest && has_expired(*oldest) && access_tokens.try_lock(oldest->place))
            access_tokens.remove({oldest->digest});
}

std::optional<StoredToken> find_by_id(const char *id) {
    if (strlen(id) != 2 * token_id_bytes || strspn(id, "0123456789abcdef") != strlen(id))
        return std::nullopt;
    std::optional<StoredToken> row = access_tokens.at_least(
        {DirectFunctionCall2(binary_decode, CStringGetTextDatum(id), CStringGetTextDatum("hex"))});
    return row && strcmp(id_of(row->digest), id) == 0 ? row : std::nullopt;
}

} // namespace

Maker Maker::of_session() {
    // In a SECURITY DEFINER function the session's user need not be a member of the current one.
    return {GetUserId(), session_logins(),
            pg::may_set_role(GetSessionUserId(), GetUserId()) ? GetSessionUserId() : GetUserId()};
}

void Maker::require_right_to(Oid other, const char *what) {
    if (const char *name = GetUserNameFromId(other, false); !pg::may_set_role(GetUserId(), other))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied to make %s for role \"%s\"", what, name),
                errhint("That takes the right to SET ROLE to it."));
}

bool Maker::may_act_as(Oid other) const {
    return SearchSysCacheExists1(AUTHOID, other) && pg::may_set_role(role, other) && pg::may_set_role(member, role) &&
           std::ranges::all_of(logins, is_login_valid) &&
           DatumGetBool(OidFunctionCall3(F_HAS_DATABASE_PRIVILEGE_OID_OID_TEXT, role, MyDatabaseId,
                                         CStringGetTextDatum("CONNECT")));
}

Admission find_access_token(std::string_view token, bool is_poll) {
    if (!token.starts_with(access_token_prefix) && std::ranges::count(token, '.') == 2)
        return admit_jwt(token, is_poll);
    std::optional<StoredToken> row = access_tokens.find({pg::sha256(token)});
    if (!row || has_expired(*row) || row->format_version != token_format_version || !row->maker.may_act_as(row->role))
        return {};
    return {AccessToken{row->role, row->scope}};
}

bool has_access_tokens() {
    return access_tokens_by_expiry.at_least({GetCurrentTimestamp()}).has_value();
}

TRICKLE_SQL_FUNCTION(trickle_create_access_token) {
    enum { role, ttl, scope };
    table::require_writable("create_access_token()");
    pg::Arguments arguments(fcinfo);
    Oid own_role = DatumGetObjectId(arguments.get(role));
    Maker::require_right_to(own_role, "an access token");
    TimestampTz expires_at = arguments.deadline(ttl);
    pg::Options own_scope = arguments.options(scope, scope_keys);
    check_scope(own_scope);

    char secret[32];
    if (!pg_strong_random(secret, sizeof secret))
        ereport(ERROR, errcode(ERRCODE_SYSTEM_ERROR), errmsg("could not draw random bytes"),
                errhint("Check the system's source of them."));
    const char *token = psprintf("%s%u_%s", access_token_prefix.data(), MyDatabaseId, hex_of({secret, sizeof secret}));
    Datum digest = pg::sha256(token);
    remove_some_expired();
    access_tokens.insert(
        {digest, own_role, GetCurrentTimestamp(), expires_at, own_scope, token_format_version, Maker::of_session()});
    audit::record({GetUserId(), "create_access_token", id_of(digest), "DONE",
                   pg::Json::object({{"role", pg::Json::string(GetUserNameFromId(own_role, false))},
                                     {"expires_at", pg::Json::string(timestamptz_to_str(expires_at))},
                                     {"live_query", pg::Json::string(own_scope.string("live_query"))}})});
    enlist_database();
    return CStringGetTextDatum(token);
}

/// Whoever has a token may end it. Its id does for its maker, and for an admin.
TRICKLE_SQL_FUNCTION(trickle_revoke_access_token) {
    table::require_writable("revoke_access_token()");
    const char *given = pg::Arguments(fcinfo).string(0);
    std::optional<StoredToken> row = find_by_id(given);
    if (row && !has_privs_of_role(GetUserId(), row->maker.role))
        pg::require_admin_role(pg::AdminRole::Admin, "revoke another role's access token");
    if (row = row ? row : access_tokens.find({pg::sha256(given)}); !row) {
        ereport(NOTICE, errmsg("there is no such access token, skipping"));
        PG_RETURN_VOID();
    }
    if (access_tokens.try_lock(row->place, LockWaitBlock))
        access_tokens.remove({row->digest});
    audit::record({GetUserId(), "revoke_access_token", id_of(row->digest), "DONE", {"{}"}});
    PG_RETURN_VOID();
}

} // namespace trickle::control
