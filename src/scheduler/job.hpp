#pragma once

#include "core/agenda.hpp"
#include "pg/server.hpp"

namespace trickle::scheduler {

/// Refreshes a table in a transaction of its own, and puts a failure on the table's record. It does not raise.
core::Agenda::Outcome run_job(Oid table);

} // namespace trickle::scheduler
