// What a group does about a schema change, and about a change that cannot be decoded.
#pragma once

#include "relay/groups/checkpoint.hpp"
#include "relay/log/log.hpp"

namespace trickle::relay {

enum class Policy { Pause, Fail, Dynamic, Callback };

Policy schema_policy(const pg::Options &options);
Policy decode_policy(const pg::Options &options);

/// Raises unless the options are sound, with a callback where a policy needs one.
void check_policies(const Group &group);

/// What a SCHEMA marker says of one table.
struct News {
    const char *relation;
    bool has_other_rows;
    pg::Json body;
    /// Valid if the table is new to the stream, and the group gets its rows by a backfill.
    Oid backfilled = InvalidOid;
};

/// The body of such a marker. `old` is null for a table that is new.
pg::Json describe_change(const Selection &selection, const Table *old, const Table &table, bool has_other_rows);

/// Of the schema version that begins at this position. Empty if it does not concern the group.
pg::Vector<News> news_at(const Standing &standing, int64 position);

/// Why a group gets no further.
struct Stop {
    int code;
    /// Of the marker, of the gap, or of the transaction that cannot be decoded.
    int64 position;
    const char *detail;
    bool lacks_rows = false;
    /// The group's condition cannot be evaluated, which resuming does not mend.
    bool is_undecided = false;

    /// The last position that the group may acknowledge.
    int64 limit() const;
    [[noreturn]] void raise(const Group &group) const;
};

/// Applies a group's policies.
class Judge {
  public:
    /// Without `may_call`, it takes a callback to say no.
    Judge(const Standing &standing, bool may_call) : standing_(standing), may_call_(may_call) {}

    std::optional<Stop> on_news(int64 position, std::span<const News> news) const;
    std::optional<Stop> on_failure(int64 position, const char *change_id, const char *detail, bool lacks_rows) const;
    /// The first schema change up to this position that stops the group.
    std::optional<Stop> first_stop_through(int64 position) const;

  private:
    bool goes_on(Policy policy, const pg::Json &event) const;

    const Standing &standing_;
    bool may_call_;
};

/// What the group has come up against, as far as that is known without reading.
std::optional<Stop> known_stop(const Standing &standing);
/// The same, but only a decoding failure.
std::optional<Stop> known_failure(const Standing &standing);

} // namespace trickle::relay
