#include "core/scheduling/agenda.hpp"

#include <algorithm>

namespace trickle::core {

namespace {

constexpr Microseconds first_backoff = 100 * millisecond;
constexpr Microseconds usual_max_backoff = 10 * second;
constexpr Microseconds max_backoff = 600 * second;
/// What a lag of zero means for a table that no commit can wake.
constexpr Microseconds poll_period = second;

Microseconds backoff(Agenda::Outcome outcome, int setbacks, Microseconds duration) {
    Microseconds doubled = first_backoff << std::min(setbacks, 16);
    if (outcome == Agenda::Outcome::Busy)
        return std::min(doubled, second);
    // A failure that takes long to reach is retried less often, so it keeps at most a fifth of one worker.
    return std::min({doubled, std::max(usual_max_backoff, 4 * duration), max_backoff});
}

Microseconds next_cron_time(const Agenda::Table &table, Microseconds now) {
    if (table.schedule.kind != Schedule::Kind::Cron)
        return Agenda::never;
    return table.schedule.cron.next_after(now / second, table.zone) * second;
}

} // namespace

Agenda::Agenda(std::span<const Table> tables, std::span<const Edge> edges, const Agenda *previous, Microseconds now,
               Memory &memory)
    : entries_(&memory), edges_(edges.begin(), edges.end(), &memory),
      order_(dependency_order(tables.size(), edges, memory)) {
    auto by_downstream = [](const Edge &a, const Edge &b) { return a.downstream < b.downstream; };
    std::sort(edges_.begin(), edges_.end(), by_downstream);
    std::span<const Edge> sorted(edges_.data(), edges_.size());

    for (const Table &table : tables) {
        auto [first, last] = std::equal_range(sorted.begin(), sorted.end(), Edge{0, entries_.size()}, by_downstream);
        Progress progress;
        progress.started_at = table.data_timestamp;
        if (previous) {
            auto known = std::find_if(previous->entries_.begin(), previous->entries_.end(),
                                      [&](const Entry &entry) { return entry.table.id == table.id; });
            if (known != previous->entries_.end())
                progress = known->progress;
        }
        progress.changed = true;
        if (progress.next_cron_time > now)
            progress.next_cron_time = next_cron_time(table, now);
        entries_.push_back({.table = table, .progress = progress, .inputs = {first, last}});
    }
}

Microseconds Agenda::due_time(const Entry &entry) const noexcept {
    const Schedule &schedule = entry.table.schedule;
    const Progress &progress = entry.progress;
    Microseconds due = entry.stale ? entry.wanted_at : never;
    if (schedule.is_timed() && !progress.started_at) {
        due = 0;
    } else if (schedule.kind == Schedule::Kind::Cron) {
        due = std::min(due, progress.next_cron_time);
    } else if (schedule.kind == Schedule::Kind::Lag && entry.stale) {
        Microseconds lag = schedule.lag == 0 && entry.table.polled ? poll_period : schedule.lag;
        // Start early by the time that a refresh takes, so that it ends within the lag.
        due = std::min(due, *progress.started_at + lag - std::min(progress.duration, lag / 2));
    }
    return std::max(due, progress.retry_at);
}

/// A table that follows one stream table lets it refresh once first, and asks it to.
bool Agenda::waits_for_upstream(Entry &entry, Microseconds due, Microseconds now) noexcept {
    if (!entry.table.follows_one_table || entry.inputs.empty())
        return false;
    Microseconds since = entry.progress.waiting_since.value_or(now);
    entry.progress.waiting_since = since;
    Entry &upstream = entries_[entry.inputs[0].upstream];
    if (upstream.progress.job)
        return true;
    if (!upstream.stale || upstream.progress.retry_at > now || upstream.progress.started_at >= since)
        return false;
    upstream.wanted_at = std::min(upstream.wanted_at, due);
    return true;
}

Agenda::Next Agenda::next(Microseconds now, std::span<const Lane> full) noexcept {
    for (std::size_t index : order_) {
        Entry &entry = entries_[index];
        entry.stale = entry.progress.changed || (entry.table.polled && now >= entry.progress.sleeps_until);
        entry.busy = entry.progress.job.has_value();
        entry.held = false;
        entry.wanted_at = never;
        for (const Edge &edge : entry.inputs) {
            const Entry &upstream = entries_[edge.upstream];
            entry.stale |= upstream.stale && upstream.progress.retry_at <= now;
            entry.busy |= upstream.busy;
        }
        entry.blocked = entry.table.follows_one_table ? entry.progress.job.has_value() : entry.busy;
    }

    Next next;
    Microseconds oldest_due = never;
    for (auto index = order_.rbegin(); index != order_.rend(); ++index) {
        Entry &entry = entries_[*index];
        Microseconds due = due_time(entry);
        // Without this, two busy upstream tables that take turns would starve the table that joins them.
        bool queued = entry.blocked && !entry.progress.job && due <= now;
        if (queued || entry.held)
            for (const Edge &edge : entry.inputs)
                entries_[edge.upstream].held = true;
        if (entry.blocked || entry.held)
            continue;
        if (due > now) {
            entry.progress.waiting_since.reset();
            // The end of a backoff can make a dependant due.
            Microseconds retry_at = entry.progress.retry_at;
            next.wake_at = std::min(next.wake_at, retry_at > now ? retry_at : due);
            if (entry.progress.sleeps_until > now)
                next.wake_at = std::min(next.wake_at, entry.progress.sleeps_until);
        } else if (!waits_for_upstream(entry, due, now) && due <= oldest_due &&
                   std::ranges::count(full, lane_of(*index)) == 0) {
            oldest_due = due;
            next.ready = *index;
        }
    }
    return next;
}

void Agenda::start(std::size_t index, Microseconds now) noexcept {
    Entry &root = entries_[index];
    root.progress.job = root.table.id;
    root.progress.waiting_since.reset();
    root.progress.next_cron_time = next_cron_time(root.table, now);
    for (auto member = order_.rbegin(); member != order_.rend(); ++member) {
        Entry &entry = entries_[*member];
        if (entry.progress.job != root.table.id)
            continue;
        entry.progress.changed = false;
        entry.progress.sleeps_until = 0;
        entry.progress.started_at = now;
        if (!root.table.follows_one_table)
            for (const Edge &edge : entry.inputs)
                entries_[edge.upstream].progress.job = root.table.id;
    }
}

void Agenda::let_sleep(Id table, Microseconds until) noexcept {
    for (Entry &entry : entries_)
        if (entry.table.id == table) {
            entry.table.polled = true;
            entry.progress.sleeps_until = until;
        }
}

void Agenda::finish(Id job, Outcome outcome, Microseconds now, bool is_slow) noexcept {
    for (Entry &entry : entries_) {
        Progress &progress = entry.progress;
        if (progress.job != job)
            continue;
        progress.job.reset();
        progress.is_slow = entry.table.id == job ? is_slow : progress.is_slow;
        progress.duration = now - progress.started_at.value_or(now);
        if (outcome == Outcome::Done) {
            progress.setbacks = 0;
            progress.retry_at = 0;
            continue;
        }
        // Nothing was refreshed, so each is due again as soon as its backoff allows.
        progress.changed = true;
        progress.started_at.reset();
        if (entry.table.id == job)
            progress.retry_at = now + backoff(outcome, progress.setbacks++, progress.duration);
    }
}

} // namespace trickle::core
