// Which database this is, as opposed to its copies. Whatever must notice a failover, a clone or a restore stores an
// Identity with its state, and later asks how that differs from the present one.
#pragma once

#include "pg/catalog/columns.hpp"

namespace trickle::feed {

/// A uuid that differs in a restored dump, in a database made from a template, and in a clone that has been adopted.
Datum instance_id();

struct Identity {
    uint64 system_identifier = 0;
    Oid database = InvalidOid;
    /// The bytes of instance_id().
    std::array<char, 16> instance = {};
    /// Zero on a standby.
    int64 timeline = 0;
    /// A hash of the timeline, and of what tells the data directory from a copy of its files.
    uint64 data_directory = 0;

    static Identity present();

    struct Difference {
        /// As after pg_upgrade or a restore.
        bool cluster;
        bool database;
        /// As after a failover or a recovery, or on a standby.
        bool timeline;
        bool data_directory;

        /// Whether the database's history may have forked, and its slot and unlogged tables been left behind.
        bool has_moved() const { return database || timeline; }
    };
    /// From the present one.
    Difference difference() const;

    /// Binds its five columns.
    void bind(pg::Columns &column);
};

} // namespace trickle::feed
