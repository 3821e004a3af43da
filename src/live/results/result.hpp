// The stored result that subscriptions share, and the diffs that have led to it. catalog.sql explains the fields.
#pragma once

#include "live/results/requeries.hpp"
#include "live/results/rows.hpp"
#include "feed/source.hpp"

namespace trickle::live {

struct Result {
    int64 id;
    const char *live_query;
    Datum identity;
    Scope scope;
    Parameters parameters;
    uint64 policy_version;
    uint64 created_by = 0;
    int64 head = 0;
    int64 oldest = 0;
    int64 replay_events = 0;
    int64 replay_bytes = 0;
    int64 row_count = 0;
    int64 bytes = 0;
    RequeryCounts requeries = {};
    uint64 access = 0;
    int64 overflows = 0;
    int error_code = 0;
    const char *error = nullptr;
    /// Empty until the first requery after an update from 0.1.0.
    std::optional<core::Frontier> frontier = {};
};

/// Later ones are greater.
int64 new_id();

std::optional<Result> find_result(int64 id, Snapshot snapshot = nullptr);
/// Oldest first. There are several only if their first subscribers overlapped, until the worker has seen them.
pg::Vector<Result> results_with(Datum identity);
pg::Vector<int64> results_of(const char *live_query);

/// Gives it its id and its first version.
void add_result(Result &result, const Rows &rows);
void store_result(const Result &result);
void remove_result(int64 id);

Rows rows_of(int64 result, Snapshot snapshot = nullptr);

struct Event {
    core::Edit::Kind kind;
    int index;
    std::string_view key;
    std::string_view data;
};

struct Diff {
    int64 to_version;
    pg::Vector<Event> events;
    int64 bytes;
    std::optional<core::Frontier> frontier = {};
};

std::optional<Diff> find_diff(int64 result, int64 from_version, Snapshot snapshot = nullptr);

// These leave it to the caller to store the result.

/// Stores the rows and, if they look different, a diff at the result's frontier. Returns whether they do.
bool replace_rows(Result &result, const Rows &before, const Rows &after);
/// Lets go of the oldest diffs until the rest are within bounds, or only those from `kept_version` on are left.
void trim_replay(Result &result, int64 kept_version, int64 max_events, int64 max_bytes);

} // namespace trickle::live
