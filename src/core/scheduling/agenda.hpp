// Decides which stream table to refresh next. It is handed the time, and does nothing itself.
#pragma once

#include "core/scheduling/dag.hpp"
#include "core/memory.hpp"
#include "core/scheduling/schedule.hpp"

#include <cstdint>
#include <optional>
#include <span>

namespace trickle::core {

class Agenda {
  public:
    using Id = std::uint32_t;
    static constexpr Microseconds never = INT64_MAX;

    /// A table that the scheduler may refresh: neither manual nor suspended.
    struct Table {
        Id id = 0;
        Schedule schedule = {};
        Zone zone = {};
        /// Empty until the first refresh.
        std::optional<Microseconds> data_timestamp = {};
        /// Its result can change with no captured write.
        bool polled = false;
        /// Its only input is one stream table, so each refreshes in a transaction of its own.
        bool follows_one_table = false;
        std::uint32_t owner = 0;
    };

    enum class Outcome { Done, Busy, Failed };

    /// `edges` index `tables`. What `previous` knew of the same ids carries over.
    Agenda(std::span<const Table> tables, std::span<const Edge> edges, const Agenda *previous, Microseconds now,
           Memory &memory);

    /// An input of the table with this index has changed.
    void mark_changed(std::size_t index) noexcept { entries_[index].progress.changed = true; }

    /// A polled table's result stays as it is until then, unless an input changes. It holds until its next refresh.
    void let_sleep(Id table, Microseconds until) noexcept;

    struct Next {
        /// The index of the table that has been due longest, among those that can start.
        std::optional<std::size_t> ready;
        /// When one falls due if nothing else happens.
        Microseconds wake_at = never;
    };
    /// The tables of one owner whose last refresh was slow, or those of which it was not.
    struct Lane {
        std::uint32_t owner;
        bool is_slow;

        bool operator==(const Lane &) const = default;
    };
    Lane lane_of(std::size_t index) const noexcept {
        return {entries_[index].table.owner, entries_[index].progress.is_slow};
    }

    /// It passes over the lanes that are full.
    Next next(Microseconds now, std::span<const Lane> full = {}) noexcept;

    /// Records that a table which `next` returned is being refreshed, with the upstream tables that share its job.
    void start(std::size_t index, Microseconds now) noexcept;
    bool is_in_job(std::size_t index, Id job) const noexcept { return entries_[index].progress.job == job; }
    void finish(Id job, Outcome outcome, Microseconds now, bool is_slow = false) noexcept;

  private:
    struct Progress {
        bool changed = true;
        /// The table whose job is refreshing this one.
        std::optional<Id> job;
        /// Empty if never refreshed.
        std::optional<Microseconds> started_at;
        Microseconds duration = 0;
        Microseconds next_cron_time = never;
        /// Since when it has been due and waiting for its one upstream table.
        std::optional<Microseconds> waiting_since;
        Microseconds retry_at = 0;
        Microseconds sleeps_until = 0;
        int setbacks = 0;
        bool is_slow = false;
    };
    struct Entry {
        Table table;
        Progress progress;
        std::span<const Edge> inputs;
        // Worked out by next():
        bool stale = false;
        /// It, or any table upstream of it, is being refreshed.
        bool busy = false;
        /// It, or a table that its job needs, is being refreshed.
        bool blocked = false;
        /// A blocked dependant is about to refresh it.
        bool held = false;
        Microseconds wanted_at = never;
    };

    Microseconds due_time(const Entry &entry) const noexcept;
    bool waits_for_upstream(Entry &entry, Microseconds due, Microseconds now) noexcept;

    Vector<Entry> entries_;
    Vector<Edge> edges_;
    std::span<const std::size_t> order_;
};

} // namespace trickle::core
