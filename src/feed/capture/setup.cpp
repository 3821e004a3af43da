#include "feed/capture/setup.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/capture.hpp"
#include "feed/wal/drain.hpp"
#include "feed/capture/method.hpp"
#include "feed/capture/remains.hpp"
#include "feed/wal/slot.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/locks.hpp"
#include "feed/capture/pending.hpp"

namespace trickle::feed {

namespace {

void dismantle(const Source &source, const pg::Vector<Oid> &kept = {}) {
    if (pg::exists(source.relation) && source.method == Method::Trigger)
        drop_capture_triggers(source.relation);
    // With changes still to store, the decoder would wait for the lock on the buffer, and we perhaps for the decoder.
    if (source.is_read)
        drain(source, latest_frontier());
    // The janitor drops a shared one once no source has it.
    for (Oid segment : source.segments)
        if (!kept.contains(segment))
            is_shared(segment) ? remove_shared_batches(source.relation, segment, {.xmax = UINT64_MAX})
                               : pg::drop_relation(segment);
    remove_remains(source.relation);
}

} // namespace

void lock_out_writers(Oid relation, Method method) {
    if (method == Method::Refresh) {
        pg::lock(pg::Lock::Refresh, relation, ExclusiveLock);
        return;
    }
    Relation table = table_open(relation, ShareRowExclusiveLock);
    bool is_open = table->rd_refcnt > 1;
    table_close(table, NoLock);
    if (is_open || has_uncaptured_rows(relation))
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot change the capture of table \"%s\" while a query of this session is using it",
                       get_rel_name(relation)),
                errhint("Make this call in a statement that does not use the table."));
}

uint64 capture_stamp(Oid relation) {
    // One snapshot, because a switch changes the row and the triggers under no lock that keeps us out.
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    std::optional<Source> source = find_source(relation, snapshot);
    // A crash empties an unlogged table, and only an unlogged buffer shows that.
    bool is_unbroken =
        source && !source->segments.empty() && (pg::is_permanent(relation) || !source->is_logged) &&
        (source->method != Method::Wal || source->wants_wal) && !find_remains(relation, snapshot) &&
        (source->method != Method::Trigger || capture_trigger_stamp(relation, snapshot) == source->proof);
    UnregisterSnapshot(snapshot);
    return is_unbroken ? source->segments[0] : 0;
}

bool is_working(const Source &source) {
    if (source.method == Method::Wal) {
        std::optional<SlotRecord> slot = can_decode() ? find_sound_slot() : std::nullopt;
        if (!slot || slot->origin != source.proof)
            return false;
    }
    return capture_stamp(source.relation) != 0 && is_buffer_intact(source) && find_cleaned_through(source.relation);
}

bool (*is_read_by_writers)(Oid relation) = nullptr;

bool should_be_logged(const Source &source) {
    return pg::is_permanent(source.relation) &&
           (source.wants_wal || durability != unlogged || std::ranges::any_of(source.segments, is_shared) ||
            is_read_by_writers(source.relation));
}

void fit_durability(Oid relation) {
    std::optional<Source> source = find_source(relation);
    if (!source || source->is_logged == should_be_logged(*source) || std::ranges::any_of(source->segments, is_shared))
        return;
    set_buffer_logged(*source, !source->is_logged);
    source->layout_version++;
    store_source(*source);
}

Source working_source(Oid relation, Method method, Oid shared_segment) {
    Source source = find_source(relation).value_or(Source{relation, method});
    if (source.segments.empty() || !is_working(source))
        rebuild_capture(source, shared_segment);
    return source;
}

void rebuild_capture(Source &source, Oid shared_segment) {
    bool wants_wal = source.wants_wal && pg::is_permanent(source.relation);
    bool is_logged = should_be_logged(source);
    // Others can compute again what they have yet to read, but a stream's groups cannot.
    std::optional<core::Frontier> cleaned = find_cleaned_through(source.relation);
    bool keeps_history = source.is_ordered && cleaned && source.is_logged == is_logged && is_buffer_intact(source);
    pg::Vector<Oid> kept;
    for (Oid segment : keeps_history ? source.segments : pg::Vector<Oid>())
        if (!is_segment_spent(source.relation, segment, *cleaned))
            kept.push_back(segment);
    dismantle(source, kept);
    source.wants_wal = wants_wal;
    if (source.wants_wal)
        ask_for_decoder();
    source.is_logged = is_logged;
    source.active_segment = is_logged && OidIsValid(shared_segment) ? shared_segment : create_segment(source);
    source.segments = {source.active_segment};
    source.segments.append(kept);
    if (source.method != Method::Refresh) {
        source.method = Method::Trigger;
        source.proof = add_capture_triggers(source);
    }
    if (!keeps_history)
        return start_retention(source.relation, latest_frontier());
    store_widened_at(source.relation, latest_frontier());
    mark_interruption(source);
}

void remove_capture(const Source &source) {
    if (pg::exists(source.relation) && source.method != Method::Refresh)
        LockRelationOid(source.relation, ShareRowExclusiveLock);
    dismantle(source);
    remove_source(source.relation);
}

} // namespace trickle::feed
