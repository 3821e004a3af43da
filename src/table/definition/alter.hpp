// Changing a stream table's definition.
#pragma once

#include "table/definition/definition.hpp"

namespace trickle::table {

/// What is empty or null stays as it is.
struct Alteration {
    const char *query_text = nullptr;
    const char *schedule = nullptr;
    std::optional<RefreshMode> mode = {};
    std::optional<bool> is_suspended = {};
    std::optional<bool> is_external = {};
    std::optional<bool> is_fresh = {};
    std::optional<pg::Vector<const char *>> key = {};
    /// A null pointer in it stands for no channel.
    std::optional<const char *> notify_channel = {};
    /// Likewise for no condition.
    std::optional<const char *> frozen = {};
    /// Whether it may unfreeze rows, or lose their values.
    bool is_confirmed = false;

    bool is_empty() const {
        return !query_text && !schedule && !mode && !is_suspended && !is_external && !is_fresh && !key &&
               !notify_channel && !frozen;
    }
    Definition applied_to(Definition definition) const;
};

/// What it takes to give the table these options and this query, but for its status. It takes no lock that others feel.
Alteration alteration_to(Oid table, const Definition &wanted);

/// The caller has checked who may do this.
void alter(Oid table, const Alteration &alteration);

} // namespace trickle::table
