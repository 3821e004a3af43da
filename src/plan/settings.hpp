// Custom settings that a query reads by name, as policies do with current_setting('app.tenant'). Their values are
// written into the query, so that they do not depend on who refreshes it, and it stays incremental.
#pragma once

#include "pg/nodes.hpp"

namespace trickle::plan {

/// For a query whose views and policies are expanded.
pg::Vector<const char *> custom_settings_in(const Query *query);

/// `settings` are name=value.
Query *with_custom_settings(Query *query, std::span<const char *const> settings);

} // namespace trickle::plan
