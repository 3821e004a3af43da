#include "control/server/routes.hpp"

#include "core/hash.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/roles.hpp"
#include "pg/fence.hpp"
#include "pg/session/settings.hpp"

namespace trickle::control {

namespace {

struct Action {
    std::string_view kind;
    std::string_view name;
    /// $1 is the target, $2 its stream or its poison change, and $3 the confirmation. A table is given by name or by
    /// OID, which a cast from text does not take.
    const char *call;
};

/// The functions decide who may do what, and keep the audit log.
constexpr Action actions[] = {
    {"stream_table", "pause", "alter_stream_table(regclassin($1::cstring), status => 'SUSPENDED')"},
    {"stream_table", "resume", "alter_stream_table(regclassin($1::cstring), status => 'ACTIVE')"},
    {"stream_table", "refresh", "refresh_stream_table(regclassin($1::cstring))"},
    {"stream_table", "repair", "repair_stream_table(regclassin($1::cstring))"},
    {"group", "pause", "alter_group($2, $1, 'PAUSED')"},
    {"group", "resume", "alter_group($2, $1, 'ACTIVE')"},
    {"group", "rewind", "reset_group($2, $1, 'EARLIEST', $3)"},
    {"group", "reseed", "reset_group($2, $1, 'SNAPSHOT', $3)"},
    {"group", "remove", "drop_group($2, $1, confirm => $3)"},
    {"transformation", "pause", "alter_transformation($1, 'PAUSED')"},
    {"transformation", "resume", "alter_transformation($1, 'ACTIVE')"},
    {"transformation", "retry", "resolve_poison($1, $2, 'RETRY')"},
    {"transformation", "quarantine", "resolve_poison($1, $2, 'QUARANTINE')"},
    {"sync", "pause", "alter_sync($1, status => 'PAUSED')"},
    {"sync", "resume", "alter_sync($1, status => 'ACTIVE')"},
    {"sync", "retry", "resolve_poison($1, $2, 'RETRY')"},
    {"sync", "quarantine", "resolve_poison($1, $2, 'QUARANTINE')"},
    {"slot", "drop", "drop_slot($3)"},
};

/// An id is its client's own choice, and counts only within a role.
Oid lock_key_of_action(const char *id) {
    return static_cast<Oid>(core::hash_bytes(psprintf("%u %s", GetUserId(), id)));
}

/// As with pg_cancel_backend(), the action may end before the signal arrives. Its own answer tells which it was.
Response stop_action(const char *id) {
    for (pid_t pid : pg::holders_of(pg::Lock::Action, lock_key_of_action(id)))
        kill(pid, SIGINT);
    return {200, json_type, "{}"};
}

Response act(const Request &request) {
    constexpr const char *members[] = {"kind", "action", "target", "stream", "change_id", "confirm", "id"};
    pg::Options body(pg::Json{request.argument}.jsonb(), members);
    auto text = [&](const char *key) { return body.has(key) ? body.text(key) : ""; };
    if (text("kind") == std::string_view("action") && text("action") == std::string_view("stop"))
        return stop_action(text("target"));
    const Action *action = std::ranges::find_if(
        actions, [&](const Action &each) { return each.kind == text("kind") && each.name == text("action"); });
    if (action == std::end(actions))
        pg::Options::refuse("action", "The manual's page on the dashboard lists the actions for each kind.");

    if (body.has("id"))
        pg::lock(pg::Lock::Action, lock_key_of_action(text("id")), ShareLock);
    // Unlike what our processes do by themselves, this would not be done again after a crash.
    pg::set_for_transaction("synchronous_commit", "on");
    Oid types[] = {TEXTOID, TEXTOID, TEXTOID};
    Datum values[] = {CStringGetTextDatum(text("target")),
                      CStringGetTextDatum(text(body.has("change_id") ? "change_id" : "stream")),
                      CStringGetTextDatum(text("confirm"))};
    const char *statement = psprintf("SELECT trickle.%s", action->call);
    SPI_connect();
    SPI_execute_with_args(statement, std::size(values), types, values, nullptr, false, 0);
    SPI_finish();
    return {200, json_type, "{}"};
}

/// The role cannot name our private functions.
Response report(std::string_view content_type, const char *function) {
    return {200, content_type, pg::payload(OidFunctionCall0(pg::find_function(pg::store_schema, function, {})))};
}

/// Its plan takes locks. Its history does not, and is wanted most when the table is blocked.
Response report_on_table(Datum table) {
    Oid function = pg::find_function(pg::store_schema, "table_report", {OIDOID, BOOLOID});
    MemoryContext context = CurrentMemoryContext;
    Datum report = 0;
    pg::set_for_transaction("lock_timeout", "50ms");
    auto make = [&](bool with_plan) {
        report = pg::in_context(context, [&] { return OidFunctionCall2(function, table, BoolGetDatum(with_plan)); });
    };
    if (ErrorData *error = pg::attempt([&] { make(true); }))
        error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ? make(false) : ReThrowError(error);
    return {200, json_type, pg::payload(report)};
}

/// Whether it is the id of a group, a transformation or a sync in the overview, rather than the name of a table.
bool is_group_id(std::string_view name) {
    return name.starts_with("group:") || name.starts_with("transformation:") || name.starts_with("sync:");
}

Response report_on_group(const char *id) {
    Oid function = pg::find_function(pg::store_schema, "group_report", {TEXTOID});
    return {200, json_type,
            pg::payload(OidFunctionCall1Coll(function, DEFAULT_COLLATION_OID, CStringGetTextDatum(id)))};
}

} // namespace

Response route(const Request &request) {
    std::string_view path = request.path;
    if (!request.token.scope.keys().empty())
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("this access token is only for live queries"),
                errhint("Make one with no scope."));
    pg::require_admin_role(pg::AdminRole::Viewer, "watch trickle over HTTP");
    if (path == "/metrics")
        return report("text/plain; version=0.0.4; charset=utf-8", "metrics");
    if (path == "/api/overview")
        return report(json_type, "overview");
    if (path == "/api/action")
        return act(request);
    if (path != "/api/table")
        elog(ERROR, "the HTTP module has passed on a path that is no route");
    if (is_group_id(request.argument))
        return report_on_group(request.argument);
    return report_on_table(DirectFunctionCall1(regclassin, CStringGetDatum(request.argument)));
}

} // namespace trickle::control
