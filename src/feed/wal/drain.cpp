#include "feed/wal/drain.hpp"

#include "feed/wal/slot.hpp"
#include "pg/session/process.hpp"

namespace trickle::feed {

namespace {

constexpr core::Microseconds patience = 10 * core::second;
constexpr core::Microseconds drain_poll = 20 * core::millisecond;

/// Returns true once `is_over(origin, drained)`; false if the decoder stands still.
template <class IsOver>
bool wait_for_decoder(IsOver is_over) {
    core::Microseconds moved_at = pg::now();
    bool has_answered = false;
    for (uint32 progress = 0;; has_answered = decoder.await_round(pg::now() + drain_poll)) {
        worker::Task::Status status = decoder.status();
        if (is_over(status.notes[0], status.notes[1]))
            return true;
        moved_at = std::exchange(progress, status.progress) != status.progress ? pg::now() : moved_at;
        if (pg::now() - moved_at > patience)
            return false;
        // It has no slot yet.
        if (has_answered)
            pg_usleep(drain_poll);
        CHECK_FOR_INTERRUPTS();
    }
}

} // namespace

bool can_decode() {
    return worker::has_pool() && wal_level >= WAL_LEVEL_LOGICAL && max_replication_slots > 0;
}

std::optional<XLogRecPtr> decoded_origin() {
    // The decoder of an extension that was dropped a moment ago may still be there.
    XLogRecPtr origin = decoder.status().notes[0];
    std::optional<SlotRecord> record = find_slot_record();
    return record && record->origin == origin ? std::optional(origin) : std::nullopt;
}

std::optional<XLogRecPtr> await_decoder() {
    wait_for_decoder([](XLogRecPtr, XLogRecPtr) { return decoded_origin().has_value(); });
    return decoded_origin();
}

Drain drain(const Source &source, const core::Frontier &frontier) {
    if (source.method != Method::Wal)
        return Drain::Done;
    if (!can_decode())
        return Drain::Lost;
    // While xmax stands still, transactions only ever leave the list. So these numbers identify a snapshot.
    static std::array<uint64, 3> last_drained = {};
    std::array<uint64, 3> wanted = {source.proof, frontier.xmax, frontier.running.size()};
    if (wanted == last_drained && decoder.status().notes[0] == source.proof)
        return Drain::Done;

    // A commit's record is written before anyone sees the commit.
    XLogRecPtr target = end_of_wal();
    bool is_lost = false;
    bool is_over = wait_for_decoder([&](XLogRecPtr origin, XLogRecPtr drained) {
        if (origin == source.proof)
            return drained >= target;
        std::optional<SlotRecord> record = find_sound_slot();
        return is_lost = !record || record->origin != source.proof;
    });
    if (is_lost || !is_over)
        return is_lost ? Drain::Lost : Drain::Stalled;
    last_drained = wanted;
    return Drain::Done;
}

} // namespace trickle::feed
