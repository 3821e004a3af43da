// Whose a destination's targets are. A snapshot and a swap delete what a target holds, so a sync goes ahead only where
// that is nothing, or what it has written itself. It takes both sides to prove that: the destination knows a sync only
// by its name, and the source does not know which store is behind an address.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

/// What a destination says on a new connection.
struct Finding {
    Bookmark::Text text;
    bool is_intact;
    std::optional<Bookmark> bookmark;
    /// Another sync has taken one of the targets.
    bool is_displaced;
    /// If it is not intact, and the targets of the other tables are.
    pg::Vector<Oid> lost_tables = {};

    static Finding at(Link &link, bool (*is_wanted_elsewhere)() = nullptr);
    bool is_of(const Generation &generation) const {
        return bookmark && bookmark->instance == present_instance() && bookmark->generation == generation.number;
    }
    bool has_rows() const { return is_intact && bookmark && bookmark->position != Bookmark::unseeded; }
};

/// What the source knows of a sync's right to its targets. It is made in a transaction, and needs none afterwards.
struct Tenancy {
    Targets targets;
    uint64 instance = 0;
    bool may_replace = false;
    /// The names of this database's syncs, in UTF-8.
    pg::Vector<const char *> syncs = {};

    /// In the current context.
    static Tenancy of(const Generation &generation);

    /// Null unless the live checkpoint is another's, and has to be left to it.
    const char *objection_to(const Finding &live) const;
    /// Raises SQLSTATE TK055 unless the sync may empty each target. The link is to the live rows, and has read that
    /// checkpoint. Returns whether another sync may have to be displaced.
    bool require_free(Link &link, const Finding &live) const;
};

} // namespace trickle::sync
