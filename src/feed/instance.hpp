#pragma once

#include "pg/server.hpp"

namespace trickle::feed {

/// A uuid that tells this database from its copies.
Datum instance_id();

} // namespace trickle::feed
