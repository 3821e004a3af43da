// Finding the records of a batch that later ones undo.
#include "sync/batch.hpp"

namespace trickle::sync {

void fold(std::span<TrickleRecord> records, int target_count) {
    auto *is_truncated = pg::make_array<bool>(target_count);
    // For each key, its last record.
    std::size_t mask = std::bit_ceil(2 * records.size() + 1) - 1;
    auto **slots = pg::make_array<TrickleRecord *>(mask + 1);
    for (std::size_t i = records.size(); i-- > 0;) {
        TrickleRecord &record = records[i];
        if (is_truncated[record.target]) {
            record.flags |= TRICKLE_RECORD_SUPERSEDED;
        } else if (record.operation == TRICKLE_TRUNCATE) {
            is_truncated[record.target] = true;
        } else {
            std::size_t at = core::hash_bytes(view(record.id), record.target) & mask;
            while (slots[at] && (slots[at]->target != record.target || view(slots[at]->id) != view(record.id)))
                at = (at + 1) & mask;
            if (slots[at])
                record.flags |= TRICKLE_RECORD_SUPERSEDED;
            else
                slots[at] = &record;
            // The key's first record has the last word.
            slots[at]->flags &= ~TRICKLE_RECORD_FRESH;
            slots[at]->flags |= record.operation == TRICKLE_INSERT ? TRICKLE_RECORD_FRESH : 0;
        }
    }
    pfree(static_cast<void *>(slots));
}

} // namespace trickle::sync
