// Settings, written as name=value.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

/// That of the first one with this name. Null if there is none.
const char *setting_in(std::span<const char *const> settings, const char *name);

/// What ALTER ROLE and ALTER DATABASE give a new session of the role, those that win first.
Vector<const char *> login_settings(Oid role);

/// The value that those give an integer setting, or `otherwise`. `unit` is a GUC_UNIT flag.
int login_integer(Oid role, const char *name, int unit, int otherwise);

/// In one of our own processes, until the enclosing run_as() ends: the limit on temporary files that a session of the
/// current role would have.
void apply_login_limits(Oid role = GetUserId());

/// Whether it is a name that an application has made up, such as app.tenant, whether or not it is set.
bool is_custom_setting(const char *name);

/// The value that a custom setting has where nobody sets it: that in the server's configuration, or the empty string.
const char *server_value_of(const char *name);

/// As SET LOCAL does.
void set_for_transaction(const char *name, const char *value);

/// Changes a setting until the enclosing run_as() ends.
void set_locally(const char *name, const char *value);

/// Gives every custom setting its value in the list; failing that the server's, or the empty string.
void set_custom_settings_locally(std::span<const char *const> settings);

} // namespace trickle::pg
