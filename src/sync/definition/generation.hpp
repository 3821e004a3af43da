// One copy of a sync's tables at its destination: the live one, or the one that a rebuild is making.
#pragma once

#include "pg/catalog/catalog.hpp"
#include "relay/groups/readers.hpp"
#include "sync/destination/link.hpp"
#include "sync/mapping/mapping.hpp"

namespace trickle::sync {

/// Why the worker has stopped, other than for a poison record. At Occupied it keeps trying, since the remedy may be at
/// the destination.
enum class Halt { None, Suspended, MappingChanged, AwaitingRebuild, Unverified, Refused, Occupied };

/// What a dump has of it: its group's `reader_options`.
struct Definition {
    const char *name;
    const char *server;
    bool is_staged;
    pg::Options options;
    /// It has found that its destination is another's. So a copy of it has nothing to inherit there.
    bool is_refused = false;
    /// Tells it from other syncs of its name, but not from its copies. Empty if 0.1.0 has made it.
    const char *id = "";

    static Definition of(const relay::Group &group);
    pg::Options stored() const;
};

/// How far the scheduled reconciling has come in one table: first through its rows, and then through the keys at the
/// destination.
struct TableProgress {
    /// Where the next of its rows are.
    Oid leaf = InvalidOid;
    /// The leaf's relfilenode, since a rewrite moves the rows.
    Oid file = InvalidOid;
    int64 block = 0;
    /// The destination's. Null until the rows are done.
    const char *cursor = nullptr;
    int64 differences = 0;
};

/// Its group, and a row of the table `generation`, which explains the fields. Written under the group's lock.
struct Generation {
    relay::Standing standing;
    Definition definition;
    /// Zero for one that came from a dump.
    int64 number = 0;
    Oid server = InvalidOid;
    Datum stored_targets = 0;
    int64 revision = 0;
    feed::Identity identity = {};
    int64 token = 0;
    bool may_take_over = false;
    int64 written_version = 0;
    int64 earliest_version = 0;
    Halt halt = Halt::None;
    const char *halt_reason = nullptr;
    int64 halt_position = 0;
    int64 failure_count = 0;
    TimestampTz written_at = 0;
    TimestampTz reconciled_at = 0;
    int64 difference_count = 0;
    const char *warning = nullptr;
    TimestampTz warned_at = 0;
    int64 compared_tables = 0;
    int64 differences_so_far = 0;
    TableProgress progress = {};
    pg::Vector<Oid> stale_tables = {};
    int64 sent_through = 0;
    TimestampTz retry_at = 0;

    static Generation of(const relay::Standing &standing);
    static std::optional<Generation> find(feed::ConsumerId id);
    static std::optional<Generation> find(const char *name, bool is_staged);
    /// For a worker, whose transactions do not hold the extension yet. Empty also if that is gone.
    static std::optional<Generation> hold(feed::ConsumerId id) {
        return pg::hold_extension() ? find(id) : std::nullopt;
    }
    /// Takes its lock, and returns it as it is then.
    Generation locked() const { return of(relay::Standing::of(relay::lock_group(group()))); }
    /// With its group.
    void store() const;
    static void forget(feed::ConsumerId id);

    relay::Group &group() { return standing.group; }
    const relay::Group &group() const { return standing.group; }
    feed::ConsumerId id() const { return standing.group.id; }
    Oid owner() const;
    Settings settings() const { return Settings(definition.options); }
    Targets targets() const { return Targets::from(stored_targets); }
    bool is_in_snapshot() const { return standing.checkpoint.snapshot != 0; }
    /// Also if a backlog comes first.
    bool awaits_snapshot() const { return is_in_snapshot() || standing.checkpoint.later_snapshot != 0; }
    /// Those with pieces of a backfill that have yet to be written.
    pg::Vector<Oid> unfilled_tables() const;
    /// Whether the position is in a log's backlog, which a snapshot follows.
    bool precedes_snapshot(int64 position) const {
        return position != 0 && standing.checkpoint.later_snapshot != 0 &&
               position < standing.checkpoint.later_snapshot_position;
    }
    /// Whether the destination has all of the transaction at this position.
    bool has_passed(int64 position) const { return !is_in_snapshot() && position <= standing.position(); }
    int64 seed() const { return standing.checkpoint.snapshot_epoch; }

    /// The tables that it takes, as they are now.
    relay::Shape present_shape() const;

    /// Raises unless its owner may read the stream and use the server.
    Endpoint endpoint() const;
    /// Whether its destination keeps changes, not rows. One whose server is gone may have.
    bool is_for_log() const { return !Endpoint::is_copy(server); }
    /// In the current context. With `is_staged` false, to the live rows.
    Link *link(bool is_staged) const;
    /// The tables whose changes it leaves to the sync's other generation.
    pg::Vector<Oid> left_out() const { return definition.is_staged ? targets().kept_tables() : stale_tables; }

    /// Why it may not touch its destination until someone resumes it; null if it may.
    const char *suspension() const;
    void require_not_suspended() const;
    bool can_run() const;
    relay::Status status() const;
    void forget_failures();
    /// The result of a whole comparison. A scheduled one that is under way starts again.
    void note_differences(int64 count);
    void restart_comparison();
    /// Stores it.
    void note_refusal(bool is_refused);
    void stop(Halt why, const char *reason, int64 position = 0);
};

/// Why a generation needs a new snapshot.
struct Reseed {
    /// Null if it needs none.
    const char *reason = nullptr;
    /// Whether its next changes can be read.
    bool can_read_on = true;
};

/// What a destination's checkpoint knows this database by.
uint64 present_instance();

/// Pins the settings under which a sync's rows are mapped.
void pin_settings(Oid owner, const char *search_path, bool has_transform);
/// Compiles the mapping of each table. Call it as the sync's owner, with those settings.
Targets map_tables(const Settings &settings, const relay::Shape &shape, const Endpoint &endpoint);
/// Of the stream's tables as they are now. Empty unless its options still map them the same way.
std::optional<Targets> present_targets(const Generation &generation);
/// Whether other tables have taken the names of some of its own, and map just as those did.
bool has_replaced_tables(const Generation &generation);

} // namespace trickle::sync
