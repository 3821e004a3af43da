#include "pg/session/identity.hpp"

// Or the header would need those of Kerberos. Port has the same layout either way.
#undef ENABLE_GSS
extern "C" {
#include "libpq/libpq-be.h"
}

namespace trickle::pg {

bool hides_client = false;

namespace {

struct Identity {
    Oid session_user;
    bool is_session_superuser;
    /// InvalidOid without SET ROLE.
    Oid role;
    bool is_role_superuser;

    bool operator==(const Identity &) const = default;
};

/// It reads no catalog, so it works after an error.
void assume(const Identity &identity) {
    Oid current_role;
    int context;
    GetUserIdAndSecContext(&current_role, &context);
    SetUserIdAndSecContext(current_role, 0);
    SetSessionAuthorization(identity.session_user, identity.is_session_superuser);
    SetCurrentRoleId(identity.role, identity.is_role_superuser);
    SetUserIdAndSecContext(current_role, context);
}

GucShowHook &show_hook_of(const char *name) {
    auto *setting = *std::ranges::find(all_settings(), std::string_view(name), &config_generic::name);
    return reinterpret_cast<config_string *>(setting)->show_hook;
}

/// Hides it, or shows it again. Like a background process, the session then has no addresses and no system_user. The
/// server cannot be made to forget that name, so here it is empty; parallel workers get none.
void swap_connection() {
    static sa_family_t client = AF_UNIX, server = AF_UNIX;
    if (MyProcPort) {
        std::swap(MyProcPort->raddr.addr.ss_family, client);
        std::swap(MyProcPort->laddr.addr.ss_family, server);
    }
#if PG_VERSION_NUM >= 160000
    static const char *login = nullptr;
    static char initial = '\0';
    std::swap(MyClientConnectionInfo.authn_id, login);
    if (const char *name = GetSystemUser())
        std::swap(*const_cast<char *>(name), initial);
#endif
}

} // namespace

/// These two are not set, only shown otherwise: the first takes a superuser, and the second names the session in the
/// log and in pg_stat_activity.
void assign_hides_client(bool is_hidden, void *) {
    static GucShowHook &authorization = show_hook_of("session_authorization");
    static GucShowHook &application = show_hook_of("application_name");
    authorization = is_hidden ? +[]() -> const char * { return GetUserNameFromId(GetSessionUserId(), false); }
                              : nullptr;
    application = is_hidden ? +[] { return ""; } : nullptr;
    if (is_hidden != hides_client)
        swap_connection();
}

void become(Oid role) {
    static Oid own_role = GetSessionUserId();
    SetSessionAuthorization(OidIsValid(role) ? role : own_role, !OidIsValid(role) || superuser_arg(role));
}

void as_session_of(Oid role, void (*work)(void *), void *argument) {
    Oid outer_role = GetCurrentRoleId();
    const Identity outer{GetSessionUserId(), GetSessionUserIsSuperuser(), outer_role,
                         OidIsValid(outer_role) && strcmp(GetConfigOption("is_superuser", false, false), "on") == 0};
    const Identity inner{role, superuser_arg(role), InvalidOid, false};
    int settings_level = NewGUCNestLevel();
    set_config_option(hides_client_name, "on", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
    PG_TRY();
    {
        if (inner != outer)
            assume(inner);
        work(argument);
        AtEOXact_GUC(false, settings_level);
    }
    PG_FINALLY();
    {
        if (inner != outer)
            assume(outer);
    }
    PG_END_TRY();
}

} // namespace trickle::pg
