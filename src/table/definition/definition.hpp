// What a user has said about a stream table.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/session/roles.hpp"
#include "worker/task.hpp"

namespace trickle::table {

enum class RefreshMode { Auto, Differential, Full, Immediate };
inline constexpr const char *mode_names[] = {"AUTO", "DIFFERENTIAL", "FULL", "IMMEDIATE"};
inline constexpr const char *reads_names[] = {"STORED", "FRESH"};
inline constexpr const char *orchestration_names[] = {"MANAGED", "EXTERNAL"};

struct Definition {
    Oid table;
    /// Null if it is not known.
    const char *query_text;
    const char *schedule;
    RefreshMode mode;
    bool is_suspended;
    /// Empty if the key is left to inference.
    pg::Vector<const char *> key;
    /// name=value
    pg::Vector<const char *> settings;
    const char *notify_channel;
    bool is_set_aside;
    /// Only refresh_graph_strict() refreshes it.
    bool is_external;
    bool is_fresh;
    /// A condition on its columns, as the user wrote it. Null unless it is a rollup.
    const char *frozen;
    /// Null unless it is partitioned.
    const char *partition_width;

    /// An IMMEDIATE table always has a timed one, for its first fill after a restore and for a query that reads the
    /// clock.
    core::Schedule parsed_schedule() const;
    /// Whether a recompute stage is refused.
    bool must_be_incremental() const { return mode == RefreshMode::Differential || mode == RefreshMode::Immediate; }
    /// Whether its sources' writers refresh it.
    bool is_maintained() const { return mode == RefreshMode::Immediate && !is_suspended; }
    /// The same but for that, as it is while it is filled ahead of its writers.
    Definition suspended() const {
        Definition other = *this;
        other.is_suspended = true;
        return other;
    }
    /// Whether the scheduler may refresh it, if only for a dependant.
    bool is_schedulable() const;
    /// Null unless the setting is pinned.
    const char *setting(const char *name) const { return pg::setting_in(settings.span(), name); }
    /// The pinned ones, then those that the owner would get at login.
    pg::Vector<const char *> settings_and_defaults() const;
};

std::optional<Definition> find_definition(Oid table, Snapshot snapshot = nullptr);
/// Raises unless the relation is a stream table.
Definition get_definition(Oid table);
pg::Vector<Definition> all_definitions();
void store_definition(const Definition &definition);
void remove_definition(Oid table);
/// Raises unless the current role owns the table, or is an operator and the table is not EXTERNAL.
void require_operator(const Definition &definition);
/// Ends any scheduled refresh that has the table, rather than wait for it. Call it before suspending or dropping one.
void interrupt_refreshes(Oid table);

/// Keeps out refreshes and DROP.
void lock_table(Oid table);

/// The session's values of the settings to pin.
pg::Vector<const char *> current_settings();

void run_as_table(const Definition &definition, void (*work)(void *), void *argument);

/// Runs `work` as the query runs: as the table's owner, with its pinned settings. Its errors and warnings can quote
/// data, so unless the current role has the owner's privileges, their text goes only to the server log.
template <class Work>
void run_as_table(const Definition &definition, Work work) {
    run_as_table(
        definition, [](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

/// Warns if a schedule would have no effect.
void warn_if_no_scheduler();

} // namespace trickle::table
