#include "live/subscribers/scope.hpp"

#include "core/hash.hpp"
#include "feed/identity.hpp"
#include "live/definition/rules.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/values/packing.hpp"
#include "pg/session/process.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/dependencies/settings.hpp"
#include "plan/dependencies/foundations.hpp"
#include "audit/audit.hpp"
#include "pg/fence.hpp"

extern "C" {
#include "catalog/pg_auth_members.h"
#include "utils/catcache.h"
#include "utils/uuid.h"
}

namespace trickle::live {

namespace {

constexpr Size max_setting_bytes = 4096;

/// A policy can ask for any of them, with pg_has_role().
pg::Vector<Oid> roles_of(Oid member) {
    pg::Vector<Oid> roles = {member};
    for (int i = 0; i < roles.size(); i++) {
        CatCList *grants = SearchSysCacheList1(AUTHMEMMEMROLE, ObjectIdGetDatum(roles[i]));
        for (CatCTup *grant : std::span(grants->members, grants->n_members))
            roles.intern(pg::form_of<FormData_pg_auth_members>(&grant->tuple).roleid);
        ReleaseSysCacheList(grants);
    }
    std::ranges::sort(roles);
    return roles;
}

const char *value_or_empty(const char *value) {
    return value ? value : "";
}

/// Null if it is not set. One of our own processes serves many, and must not depend on which came before.
const char *session_value(const char *name) {
    const char *value = GetConfigOption(name, true, false);
    return pg::is_background() ? value_or_empty(value) : value;
}

/// Of the settings that name the session, a requery can show only the role, and only none or its own.
void add_session_setting(const char *name, Scope &scope) {
    const char *value = session_value(name);
    if (pg_strcasecmp(name, "role") != 0 ||
        (strcmp(value, "none") != 0 && strcmp(value, GetUserNameFromId(scope.role, false)) != 0))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a live query and its policies cannot use the setting \"%s\" of this session", name),
                errhint("Use current_user, which is the subscriber."));
    if (!pg::setting_in(scope.settings.span(), "role"))
        scope.settings.push_back(psprintf("role=%s", value));
}

/// A stored query has its names looked up already, so the server would not ask for this.
void require_schemas(const Query *query) {
    pg::each_node(query, [](Node *node, int) {
        if (!IsA(node, RangeTblEntry) || castNode(RangeTblEntry, node)->rtekind != RTE_RELATION)
            return;
        Oid schema = get_rel_namespace(castNode(RangeTblEntry, node)->relid);
        if (!DatumGetBool(DirectFunctionCall2(has_schema_privilege_id, schema, CStringGetTextDatum("USAGE"))))
            aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SCHEMA, get_namespace_name(schema));
    });
}

/// A replay runs nothing, so the executor's own checks do not do.
void require_privileges(Query *query) {
    pg::check_permissions(plan::permissions_needed(query));
    auto require_function = [](Oid function, void *) {
        if (!pg::may_execute(function, GetUserId()))
            aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, get_func_name(function));
        return false;
    };
    pg::each_node(query, [&](Node *node, int) {
        if (const char *name = plan::session_function_at(node))
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("a live query and its policies cannot use %s", name),
                    errhint("Use current_user, which is the subscriber."));
        if (!IsA(node, CoerceViaIO))
            check_functions_in_node(node, require_function, nullptr);
    });
}

} // namespace

Scope Scope::of_session(const Definition &definition) {
    Scope scope{GetUserId(), {}};
    for (const char *name : definition.scope_settings) {
        const char *value = session_value(name);
        if (value && strlen(value) > max_setting_bytes)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED), errmsg("setting \"%s\" takes more than 4 kB", name),
                    errhint("Put only what identifies the subscriber in the scope."));
        if (value)
            scope.settings.push_back(psprintf("%s=%s", name, value));
    }
    if (const char *claims = session_value(claims_setting);
        pg::is_background() && *claims != '\0' && !definition.has_scope_setting(claims_setting))
        scope.settings.push_back(psprintf("%s=%s", claims_setting, claims));
    return scope;
}

uint64 Scope::user(const Definition &definition) const {
    pg::Packer all;
    const char *subject = nullptr;
    if (const char *claims = pg::setting_in(settings.span(), claims_setting))
        pg::attempt_on_data([&] { subject = pg::Options(pg::Json{claims}.jsonb()).text("sub"); });
    for (const char *name : subject ? pg::Vector<const char *>() : definition.scope_settings)
        if (const char *value = value_or_empty(pg::setting_in(settings.span(), name));
            pg::is_custom_setting(name) && *value != '\0')
            all << value;
    if (const char *other = subject ? subject : all.bytes().empty() ? audit::http_client : nullptr)
        all << other;
    return all.bytes().empty() ? 0 : core::hash_bytes(all.bytes()) | 1;
}

Datum Scope::digest(const Definition &definition) const {
    pg::Packer all;
    all << int64{role};
    for (const char *name : definition.scope_settings)
        all << value_or_empty(pg::setting_in(settings.span(), name));
    return pg::sha256(all.bytes());
}

void apply_scope(const Definition &definition, const Scope &scope) {
    for (const char *name : plan::pinned_settings()) {
        const char *own = pg::setting_in(scope.settings.span(), name);
        pg::set_locally(name, own ? own : pg::setting_in(definition.settings.span(), name));
    }
    pg::set_custom_settings_locally(scope.settings.span());
    // A process cannot forget a setting that it has once had. So that functions in ours always find the same, they find
    // it empty. A user's session is left as it is.
    for (const char *name : definition.scope_settings)
        if (pg::is_background() && !pg::setting_in(scope.settings.span(), name))
            pg::set_locally(name, "");
    pg::set_locally("row_security", "on");
    pg::apply_login_limits();
    // Each requery would compile anew.
    pg::set_locally("jit", "off");
}

Bound bind(const Definition &definition, const Scope &scope, const Parameters &parameters) {
    require_grant(definition);
    Query *query = with_parameters(definition, parameters);
    Bound bound{plan::expand_views(query), limit_of(definition, query)};
    require_schemas(definition.query);
    require_privileges(bound.query);

    plan::Meaning meaning = plan::meaning_of(bound.query, true);
    plan::Foundations foundations = plan::foundations_of(bound.query);
    bound.settings = plan::settings_in(bound.query);
    bound.settings.append(foundations.settings);
    if (!foundations.session_functions.empty())
        bound.session_functions = plan::named_foundations_of(bound.query).session_functions;
    core::Digest version;
    version.add(definition.fingerprint);
    version.add(meaning.definitions);
    if (foundations.digest != 0)
        version.add(foundations.digest);
    for (Oid role : roles_of(scope.role))
        version.add(uint64{role} << 1 | has_privs_of_role(scope.role, role));
    bound.policy_version = version.value();
    return bound;
}

void complete_scope(const Definition &definition, const Bound &bound, Scope &scope) {
    for (const char *name : bound.session_functions)
        if (bool is_user = strcmp(name, "session_user") == 0; !is_user || GetSessionUserId() != scope.role)
            ereport(
                ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a function of live query \"%s\" or of a policy uses %s, which would not be the subscriber's",
                       definition.name, name),
                errhint("Use current_user%s.", is_user ? ", or log in as the subscriber" : ""));
    for (const char *name : bound.settings) {
        if (plan::names_the_session(name))
            add_session_setting(name, scope);
        const char *value = pg::is_custom_setting(name) ? session_value(name) : nullptr;
        if (value == nullptr || pg::setting_in(scope.settings.span(), name))
            continue;
        if (strcmp(value, pg::server_value_of(name)) != 0 && pg_strcasecmp(name, claims_setting) != 0)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("live query \"%s\" or a policy reads the setting \"%s\", which is not in its scope",
                           definition.name, name),
                    errhint("Create the live query with that name in the option \"scope_settings\"."));
        scope.settings.push_back(psprintf("%s=%s", name, value));
    }
}

Datum identity_of(const Definition &definition, const Scope &scope, const Parameters &parameters, const Bound &bound) {
    pg::Packer all;
    all << std::string_view(DatumGetPointer(feed::instance_id()), UUID_LEN) << definition.name
        << static_cast<int64>(definition.fingerprint) << int64{scope.role} << static_cast<int64>(bound.policy_version)
        << bound.limit;
    for (const char *setting : scope.settings)
        all << setting;
    for (const char *parameter : parameters)
        all << parameter;
    return pg::sha256(all.bytes());
}

} // namespace trickle::live
