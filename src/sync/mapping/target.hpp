// What a sync's mapping makes of one table, as far as a destination has to know.
#pragma once

#include "pg/values/options.hpp"

namespace trickle::sync {

/// TrickleTarget explains the fields.
struct Target {
    Oid table;
    const char *source;
    const char *name;
    bool is_named = false;
    pg::Vector<const char *> columns = {};
    pg::Vector<const char *> types = {};
    bool is_keyed = false;
    bool key_may_be_null = false;
    pg::Vector<int32> key = {};
    /// Of all that decides what a row becomes. It has no OID in it, and so is the same in any database.
    uint64 fingerprint = 0;
    /// Those of its transform. The second is part of its lineage. One that is empty is like any other.
    std::optional<uint64> foundations = {};
    std::optional<uint64> surroundings = {};

    /// Its lineage: Key::unique index, and the name and the number of each column that it reads. Where that changes,
    /// rows have changed unseen, or may have shared a key.
    struct Input {
        const char *name;
        int number;
    };
    Oid unique_index = InvalidOid;
    pg::Vector<Input> inputs = {};

    /// The source's half of the proof that the rows at the destination are this sync's.
    enum class Tenure {
        /// The sync has claimed a target of this name.
        Held,
        /// It has not, so rows under the sync's name are those of a namesake.
        New,
        /// The sync that it is a copy of has, under another database's identity.
        Inherited,
    };
    Tenure tenure = Tenure::New;

    /// The earlier generation whose rows it has, since rebuilds have left it out. Zero if they are its own.
    int64 kept_from = 0;

    /// Only of a retired one: the sync's options when it was made.
    pg::Options options = {};
    /// For each column, what the latest evolution has renamed it from, or an empty name.
    pg::Vector<const char *> previous_names = {};

    bool maps_like(const Target &other) const;
    bool has_lineage_of(const Target &other) const;
    /// The B-tree on its key, or InvalidOid. A backfill goes by that, since the sync sees each change that moves a row
    /// in it.
    Oid key_index() const;
    bool has_key_index() const { return OidIsValid(key_index()); }
    /// For a migration, which must not hide such a change.
    void take_lineage_of(const Target &other);
};

struct Targets {
    pg::Vector<Target> all = {};
    /// Those of a log's earlier generations, the latest first, for a backlog that the others cannot map. At the
    /// destination they are numbered on from the others.
    pg::Vector<Target> retired = {};
    /// They have followed the schema changes up to this position.
    int64 evolved_through = 0;

    static Targets from(Datum stored);
    Datum datum() const;

    /// Null if the table has none.
    const Target *find(Oid table) const;
    uint32 index_of(const Target *target) const { return target - all.begin(); }
    bool is_same_as(const Targets &other) const;

    /// Those that have an earlier generation's rows.
    pg::Vector<Oid> kept_tables() const;

    bool has(Target::Tenure tenure) const { return std::ranges::count(all, tenure, &Target::tenure) > 0; }
    void change_tenures(Target::Tenure from, Target::Tenure to);
    /// Each new target takes the tenure of the one there that has its name.
    void take_tenures_of(const Targets &earlier);
};

} // namespace trickle::sync
