#include "feed/consumers/janitor.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/consumers/cap.hpp"
#include "feed/wal/slot_cap.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "feed/buffers/writers.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/consumers/route.hpp"
#include "pg/ddl/ddl.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::feed {

int max_retention = 1024 * 1024;

namespace {

constexpr Size max_bytes_between_visits = Size{16} * 1024 * 1024;

/// How far this process is on its way to the next visit, which is due at 1. It starts at a random place, so that
/// many short sessions call as often as one long one.
std::optional<double> visit_progress;

constexpr core::Microseconds visit_period = 60 * core::second;
int configured_cap = 1024 * 1024;

} // namespace

void count_written(Size bytes) {
    Size between_visits = std::min(max_bytes_between_visits, static_cast<Size>(max_retention) * 1024 / 4);
    if (!visit_progress)
        visit_progress = pg_prng_double(&pg_global_prng_state);
    *visit_progress += static_cast<double>(bytes) / static_cast<double>(between_visits);
}

void summon_janitor_if_due() {
    if (visit_progress.value_or(0) < 1)
        return;
    visit_progress = 0;
    worker::Task(janitor).summon();
}

bool note_server_cap(int *value, void **, GucSource source) {
    configured_cap = source <= PGC_S_ARGV ? *value : configured_cap;
    return true;
}

int server_cap() {
    return configured_cap;
}

namespace {

/// Whether its buffer is one segment with nothing in it.
bool is_idle(const Source &source) {
    std::optional<core::Frontier> cleaned = find_cleaned_through(source.relation);
    return source.is_read && pg::exists(source.relation) && source.segments.size() == 1 && cleaned &&
           is_quiet_since(source.relation, *cleaned) &&
           (is_shared(source.active_segment) || pg::table_size(source.active_segment) <= BLCKSZ) &&
           !is_unclaimed(source);
}

void drop_unused_segments() {
    // First, so that the sources are no older.
    pg::Vector<Oid> unused = shared_segments();
    for (const Source &source : unused.empty() ? pg::Vector<Source>() : all_sources())
        unused.keep_if([&](Oid segment) { return !source.segments.contains(segment); });
    std::ranges::for_each(unused, pg::drop_relation);
}

/// It leaves for later what it would have to wait for.
worker::Round tidy(const worker::Run &run) {
    MemoryContext context = CurrentMemoryContext;
    // A consumer was past the cap, but had had no time to begin.
    bool has_spared = false;
    bool is_done = true;
    // A transaction each, so that no lock is held for long, and writers move on before a segment is emptied.
    auto step = [&](auto work) {
        ErrorData *error = pg::try_transaction([&] { is_done &= !pg::is_usable() || work(); });
        if (error && !pg::is_busy(error))
            ereport(LOG, errcode(error->sqlerrcode), errmsg("could not tidy the change buffers: %s", error->message));
        is_done &= error == nullptr;
    };

    relieve_slot(server_cap());
    pg::Vector<Oid> sources;
    pg::Vector<Subscription> over_cap;
    bool has_sources = false;
    step([&] {
        pg::Vector<Source> all = all_sources();
        has_sources = !all.empty();
        all.keep_if(std::not_fn(is_idle));
        Excess over = subscriptions_over_cap(all.span(), server_cap());
        has_spared = over.has_spared;
        pg::in_context(context, [&] {
            for (const Source &source : all)
                sources.push_back(source.relation);
            over_cap.append(over.subscriptions);
        });
        return true;
    });
    for (Oid source : sources) {
        step([&] { return remove_if_unused(source); });
        step([&] { return clean_up(source), true; });
        step([&] { return rotate(source, cut_off(source, over_cap.span()) ? Rotation::Now : Rotation::WhenFull); });
        step([&] { return empty_spent_segments(source); });
    }
    step([] { return drop_unused_segments(), remove_unused_routes(), true; });
    if (!is_done || has_spared)
        return worker::Round::after(run.is_summoned ? 100 * core::millisecond : core::second);
    return has_sources ? worker::Round::after(visit_period) : worker::Round{};
}

void keep_janitor() {
    if (pg::is_usable() && !all_sources().empty())
        worker::Task(janitor).summon_by(pg::now() + visit_period);
}

} // namespace

const worker::Kind janitor = {.name = "janitor", .run = tidy, .survey = keep_janitor, .can_run_alone = true};

namespace {

/// Two would do, but a transaction that stays open keeps each one that it has written to from being truncated.
constexpr int max_segments = 4;

int64 full_size() {
    return std::min(int64{64} * 1024 * 1024, int64{max_retention} * 1024 / 2);
}

} // namespace

bool rotate(Oid relation, Rotation when) {
    int64 limit = when == Rotation::Now ? 2 * BLCKSZ : full_size();
    std::optional<Source> source = find_source(relation);
    // Of those that share a segment, only the ones that are behind leave it.
    if (!source || pg::table_size(source->active_segment) < limit ||
        (is_shared(source->active_segment) &&
         is_segment_spent(relation, source->active_segment, find_cleaned_through(relation).value_or(core::Frontier{}))))
        return true;
    if (!ConditionalLockRelationOid(relation, AccessShareLock))
        return false;
    pg::lock(pg::Lock::Feed, relation, ExclusiveLock);
    source = find_source(relation);
    if (!source || pg::table_size(source->active_segment) < limit)
        return true;

    Oid smallest = std::ranges::min(source->segments, {}, pg::table_size);
    if (pg::table_size(smallest) <= limit / 2)
        source->active_segment = smallest;
    else if (source->segments.size() < max_segments)
        source->active_segment = source->segments.push_back(create_segment(*source));
    else
        return false;
    store_source(*source);
    return true;
}

bool empty_spent_segments(Oid relation) {
    std::optional<Source> source = find_source(relation);
    std::optional<core::Frontier> cleaned = find_cleaned_through(relation);
    if (!source || !cleaned)
        return true;
    bool is_done = true;
    for (Oid segment : source->segments) {
        if (segment == source->active_segment || is_shared(segment) || pg::table_size(segment) <= BLCKSZ ||
            !is_segment_spent(relation, segment, *cleaned))
            continue;
        // With the lock, nobody has a batch in it that is still to commit. The other keeps it from becoming active.
        if (!pg::try_lock(pg::Lock::Feed, relation, ShareLock) ||
            !ConditionalLockRelationOid(segment, AccessExclusiveLock)) {
            is_done = false;
            continue;
        }
        std::optional<Source> now = find_source(relation);
        if (now && now->active_segment != segment && is_segment_spent(relation, segment, *cleaned)) {
            pg::wait_point("segment_spent");
            empty_segment(segment);
        }
    }
    return is_done;
}

} // namespace trickle::feed
