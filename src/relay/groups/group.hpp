// What a group is, and where it stands. Each struct is a row of a control table, which explains the fields.
#pragma once

#include "pg/session/roles.hpp"
#include "relay/groups/selection.hpp"
#include "feed/consumers/consumer.hpp"

namespace trickle::relay {

enum class Start { Snapshot, Earliest, Latest, Checkpoint, Resume, Position, Time };
inline constexpr const char *start_names[] = {"SNAPSHOT", "EARLIEST", "LATEST", "CHECKPOINT",
                                              "RESUME",   "POSITION", "TIME"};

/// With what its row as a consumer of the feed says. Written under its Group lock.
struct Group {
    feed::ConsumerId id;
    Oid stream;
    const char *name;
    Oid owner;
    Start start;
    pg::Options options = {};
    const char *handler = nullptr;
    const char *search_path = "";
    bool is_paused = false;
    const char *poison_change = nullptr;
    int64 poison_position = 0;
    const char *error = nullptr;
    int64 reseed_count = 0;
    const char *reseed_reason = nullptr;
    pg::Vector<Oid> function_owners = {};
    bool is_sync = false;
    pg::Options reader_options = {};
    /// The SQLSTATE of `error`, while there is one.
    const char *error_code = nullptr;

    void set_error(const ErrorData &failure) {
        error = pstrdup(failure.message);
        error_code = pstrdup(unpack_sql_state(failure.sqlerrcode));
    }
    feed::Consumer consumer() const;
    /// Whether a user's program reads it.
    bool is_plain() const { return !handler && !is_sync; }
    /// In lower case.
    const char *kind() const;
    /// As in `group "a" of stream "b"`.
    const char *description() const;
};

/// For a search path that a group keeps.
template <class Work>
void run_with_path(Oid role, const char *search_path, Work work) {
    pg::run_as(role, [&] {
        pg::set_locally("search_path", search_path);
        pg::apply_login_limits();
        work();
    });
}

std::optional<Group> find_group(feed::ConsumerId id, Snapshot snapshot = nullptr);
std::optional<Group> find_group(Oid stream, const char *name);
/// Transformations and syncs have names that are unique in the database.
std::optional<Group> find_named(const char *name);
pg::Vector<Group> groups_of(Oid stream, Snapshot snapshot = nullptr);
pg::Vector<Group> all_groups();
/// Gives it its id.
void add_group(Group &group);
void store_group(const Group &group);
/// With all that it has.
void remove_group(const Group &group);

/// Takes its lock, and returns it as it is then. Raises if it has been dropped.
Group lock_group(const Group &group, LOCKMODE mode = ExclusiveLock);

/// Written under the group's Cursor lock.
struct Hold {
    int64 skipped_through = 0;
    bool is_cut_off = false;
    pg::Vector<int64> partition_skips = {};
    int64 backfilled_through = 0;
    int64 last_piece = 0;
    feed::ConsumerId group = InvalidOid;
};

Hold get_hold(feed::ConsumerId group, Snapshot snapshot);
void store_hold(feed::ConsumerId group, Hold hold);

/// Whether a transformation has changed its own stream's tables in this transaction.
bool is_own_write(feed::ConsumerId group, core::Xid xid);
/// If the current transaction is one.
void note_own_writes(const Group &group);
void forget_own_writes(feed::ConsumerId group, const core::Frontier &passed);

} // namespace trickle::relay
