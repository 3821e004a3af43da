#include "feed/buffers/dates.hpp"

#include "feed/capture/pending.hpp"

namespace trickle::feed {

int clock_offset = 0;

void record_origin(Oid relation, Period period) {
    if (std::optional<Source> source = find_source(relation); source && source->is_read)
        for (TimestampTz time : {period.earliest, period.latest})
            mark_origin(*source, time);
}

void Dates::append(pg::Vector<Entry> &entries, const Entry &entry) {
    if (entries.empty() || entries.back().key() != entry.key()) {
        entries.push_back(entry);
    } else {
        entries.back().committed_at = std::max(entries.back().committed_at, entry.committed_at);
        entries.back().origin.add(entry.origin);
    }
}

void Dates::add(const SegmentScan &batch, bool is_derived) {
    TimestampTz time = batch.written_at();
    append(entries_, {batch.xid(), is_derived, time, batch.changes() == origin ? Period{time, time} : Period{}});
}

void Dates::finish() {
    std::ranges::sort(entries_, {}, &Entry::key);
    // In place, since it never writes ahead of where it reads.
    std::span<Entry> sorted = entries_.span();
    entries_.truncate(0);
    for (Entry entry : sorted)
        append(entries_, entry);
}

Period Dates::of(core::Xid xid, bool is_derived) const {
    const Entry *entry = std::ranges::lower_bound(entries_, std::pair(xid, is_derived), {}, &Entry::key);
    return entry == entries_.end() ? Period{} : entry->period();
}

Period Dates::whole() const {
    Period all;
    for (const Entry &entry : entries_)
        all.add(entry.period());
    return all;
}

} // namespace trickle::feed
