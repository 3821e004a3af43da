// Refreshing a stream table, together with those that it is built on.
#pragma once

#include "table/refresh/update.hpp"

namespace trickle::table {

/// Which upstream stream tables are first brought to the same snapshot. Suspended and EXTERNAL ones never are.
enum class Upstream {
    None,
    /// Those that are not manual, and none if the table just follows one other.
    Scheduled,
    /// All, but none if the table just follows one other.
    Joined,
    All,
};

struct Request {
    Oid table;
    Upstream upstream = Upstream::All;
    /// Only a manual refresh leaves a trace when there is nothing to do.
    Initiator initiator = Initiator::Manual;
    std::optional<Demand> demand = {};
    /// Runs last, under the refresh's snapshot, and can return something through the request.
    void (*afterwards)(Request &request, const Compiled &compiled) = nullptr;
    engine::RowCounts returned = {};
    /// Kept up to date, so that a caller knows which table an error is about.
    Oid working_on = InvalidOid;
    /// If set, its roots take the place of `table`, and all that they are built on is refreshed.
    Graph *graph = nullptr;
};

/// The caller has checked who may do this.
Outcome refresh(Request &request);

/// A refresh that the current role asks for.
Outcome refresh_for_user(Oid table, bool force_full, bool with_upstream);

/// Raises 40001 if the active snapshot does not show the table's latest refresh.
void require_latest_refresh(Oid table);

/// Raises unless this is a place where a stream table may be changed.
void require_writable(const char *function);

} // namespace trickle::table
