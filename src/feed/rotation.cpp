#include "feed/rotation.hpp"

#include "feed/buffer.hpp"
#include "feed/janitor.hpp"
#include "pg/locks.hpp"

namespace trickle::feed {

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
    if (!source || pg::table_size(source->active_segment) < limit)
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
        if (segment == source->active_segment || pg::table_size(segment) <= BLCKSZ ||
            !is_segment_spent(segment, *cleaned))
            continue;
        // With the lock, nobody has a batch in it that is still to commit. The other keeps it from becoming active.
        if (!pg::try_lock(pg::Lock::Feed, relation, ShareLock) ||
            !ConditionalLockRelationOid(segment, AccessExclusiveLock)) {
            is_done = false;
            continue;
        }
        std::optional<Source> now = find_source(relation);
        if (now && now->active_segment != segment && is_segment_spent(segment, *cleaned)) {
            pg::wait_point("segment_spent");
            empty_segment(segment);
        }
    }
    return is_done;
}

} // namespace trickle::feed
